from collections import Counter

import pytest

from workers.messages import Chat, Generate, Job, Message
from workers.pool.routing import choose_replica

CONVERSATIONS = 6000


def homes(replicas, preamble="", later=()):
    chats = (Chat((Message("user", f"{preamble}Task {number}"), *later)) for number in range(CONVERSATIONS))
    return [choose_replica(Job(0, Generate((chat,)), 0, 0, 0), dict.fromkeys(replicas, 0)) for chat in chats]


@pytest.mark.parametrize("preamble", ["", "The same rules for every agent. " * 300], ids=["short", "long preamble"])
@pytest.mark.parametrize("replicas", [2, 3, 5, 8])
def test_replicas_get_equal_shares_of_conversations(replicas, preamble):
    shares = Counter(homes(range(replicas), preamble))
    assert [shares[replica] / CONVERSATIONS for replica in range(replicas)] == pytest.approx(
        [1 / replicas] * replicas, abs=0.02
    )


def test_a_conversation_keeps_its_replica_as_it_grows_and_when_another_is_lost():
    first = homes([0, 1, 2])
    assert homes([0, 1, 2], later=[Message("assistant", "Done."), Message("user", "More.")]) == first
    assert all(before in (1, after) for before, after in zip(first, homes([0, 2]), strict=True))
