"""Which silent workers still tell the supervisor that they live."""

import threading
from itertools import count
from types import SimpleNamespace

import pytest

from workers import heartbeat
from workers.llama.context import Context


@pytest.mark.parametrize(
    ("doing", "is_busy", "is_on_gpus", "beats"),
    [
        ("step", True, False, True),
        ("step", False, False, False),
        ("step", True, True, False),
        ("loading", True, True, True),
        ("loading", False, False, False),
        ("python", True, False, False),
    ],
)
def test_only_a_worker_that_computes_beats_without_progress(monkeypatch, doing, is_busy, is_on_gpus, beats):
    monkeypatch.setattr(heartbeat, "time", SimpleNamespace(process_time=count(step=int(is_busy)).__next__))
    monkeypatch.setattr(Context, "launching", {object()} if doing == "step" else set())
    engine = SimpleNamespace(is_alive=iter([True, True, False]).__next__, join=lambda seconds: None)
    heard = threading.Event()
    pulse = heartbeat.Heartbeat(heard.set, is_on_gpus)
    pulse.is_loading = doing == "loading"
    pulse.run(engine)
    assert heard.is_set() == beats
