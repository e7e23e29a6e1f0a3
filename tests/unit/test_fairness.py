from collections import Counter
from types import SimpleNamespace

from workers.fairness import FairQueue


def work(name, priority=0):
    return SimpleNamespace(name=name, job=SimpleNamespace(caller=name[0], priority=priority))


def served(works, shares=()):
    queue, names = FairQueue(), []
    for each in works:
        queue.add(each)
    while queue:
        queue.remove(first := next(queue.in_turn(Counter(shares))))
        names.append(first.name)
    return " ".join(names)


def test_callers_take_turns_and_each_keeps_its_own_order():
    assert served(map(work, ["a1", "a2", "a3", "b1", "b2", "c1"])) == "a1 b1 c1 a2 b2 a3"


def test_priority_comes_first_and_then_the_smaller_share():
    assert served([work("a1"), work("b1"), work("c1", priority=1)], shares="acc") == "c1 b1 a1"
