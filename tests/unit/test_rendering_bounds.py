"""A template is a program that a request feeds, so it must be stoppable."""

from itertools import count

import pytest

from tests.support.parsing import real, template_of
from workers.errors import RequestError
from workers.messages import Chat, Message, ToolCall
from workers.text import template

CUBIC = "{% for a in messages %}{% for b in messages %}{% for c in messages %}{% endfor %}{% endfor %}{% endfor %}"
ROUND = (
    Message("user", "Go."),
    Message("assistant", tool_calls=(ToolCall("a", "clock", "{}"),)),
    Message("tool", "Noon.", tool_call_id="a"),
    Message("assistant", "Done."),
)


def test_rendering_stops_once_the_job_is_closed():
    asked = count()
    with pytest.raises(RequestError, match="closed"):
        template_of(CUBIC).render(Chat(ROUND * 2500), is_closed=lambda: next(asked) >= 3)
    assert next(asked) == 4


def test_rendering_is_bounded_in_time(monkeypatch):
    monkeypatch.setattr(template, "RENDER_SECONDS", 0.1)
    with pytest.raises(RequestError, match=r"takes more than 0\.1 s of CPU") as refusal:
        template_of(CUBIC).render(Chat(ROUND * 2500))
    assert (refusal.value.status, refusal.value.param) == (400, "messages")


def test_loops_that_idle_behind_a_flag_are_left_early():
    def checks_for(rounds):
        asked = count()
        real("google-gemma-4-31B-it").render(Chat(ROUND * rounds), is_closed=lambda: next(asked) < 0)
        return next(asked)

    assert 0 < checks_for(500) < 11 * checks_for(50)
