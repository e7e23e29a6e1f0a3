"""The cache's bookkeeping, against the slow and obvious way of doing each thing."""

import random

from hypothesis import given
from hypothesis import strategies as st

from workers.memory.index import PrefixIndex
from workers.memory.slot import Cells, Slot
from workers.memory.spans import Span, Spans, text_span

token_lists = st.lists(st.sampled_from([0, 1, 256, 70_000]), min_size=1, max_size=6)


def common(a, b):
    return max(length for length in range(min(len(a), len(b)) + 1) if a[:length] == b[:length])


@given(st.lists(token_lists, max_size=25), st.sets(st.integers(0, 24)), token_lists)
def test_the_index_finds_what_comparing_with_every_key_finds(stored, removed, asked):
    index = PrefixIndex()
    index.add("another scope", text_span(asked).key, -1)
    for item, tokens in enumerate(stored):
        index.add("scope", text_span(tokens).key, item)
    for item in removed & set(range(len(stored))):
        index.remove("scope", item)
    kept = {item: tokens for item, tokens in enumerate(stored) if item not in removed}

    nearest = list(index.nearest("scope", text_span(asked).key))
    assert dict(nearest) == {item: common(tokens, asked) for item, tokens in kept.items() if tokens[0] == asked[0]}
    assert [length for _, length in nearest] == sorted(dict(nearest).values(), reverse=True)
    prefixes = [kept[item] for item in index.prefixes("scope", text_span(asked).key)]
    assert prefixes == sorted((t for t in kept.values() if asked[: len(t)] == t), key=len, reverse=True)
    overlaps = {i: max((common(kept[i], kept[j]) for j in kept if j != i), default=0) for i in kept}
    assert dict(index.overlaps()) == overlaps | {-1: 0}


@given(st.integers(0, 999))
def test_a_shared_cell_is_counted_once(seed):
    rng, cells = random.Random(seed), Cells(10_000)
    held = {Slot("", Spans([]), 0, 0): [] for _ in range(5)}
    for _ in range(60):
        slot, other = rng.sample(list(held), 2)
        action = rng.choice(["extend", "extend", "share", "cut", "toggle"])
        if action == "extend" and slot.is_busy:
            cells.extend(slot, count := rng.randrange(1, 5))
            held[slot] += [object() for _ in range(count)]
        elif action == "share":
            cells.cut(slot, 0)
            cells.share(other, slot, length := rng.randint(0, other.length))
            held[slot] = held[other][:length]
        elif action == "cut":
            cells.cut(slot, length := rng.randint(0, slot.length))
            del held[slot][length:]
        else:
            cells.set_busy(slot, not slot.is_busy)
        busy = {cell for each in held if each.is_busy for cell in held[each]}
        assert (cells.used, cells.busy) == (len(set().union(*held.values())), len(busy))
        assert all(each.is_covered == busy.issuperset(held[each]) for each in held)


def test_a_span_may_take_fewer_positions_than_cells_and_is_matched_by_its_key():
    def prompt(digest):
        return Spans([text_span([1, 2, 3]), Span(digest * 16, positions=4), text_span([4, 5])])

    assert [prompt(b"cat!").position(cell) for cell in (2, 3, 19, 20, 25)] == [2, 3, 7, 8, 13]
    index = PrefixIndex()
    index.add("", prompt(b"cat!").followed_by([6]).key, "cat")
    assert [next(index.nearest("", prompt(digest).key)) for digest in (b"cat!", b"dog!")] == [("cat", 21), ("cat", 3)]
