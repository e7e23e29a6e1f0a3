"""A request's log line explains it."""

import pytest

from tests.support.operating import log_line
from tests.support.scripts import chat

TRACE = "4bf92f3577b34da6a3ce929d0e0e4736"


def line_for(server, body, **headers):
    response = server.request("POST", "/v1/chat/completions", json=body, headers=headers)
    return log_line(server, response.headers["X-Request-ID"])


def test_it_says_where_the_time_went(puppet):
    line = line_for(puppet, chat("cueplain"))
    assert 0 <= line["prepare_seconds"] <= line["queue_seconds"] <= line["first_token_seconds"] <= line["seconds"]
    assert 0 <= line["prefill_seconds"] <= line["first_token_seconds"]
    assert line["preempted_seconds"] == 0


@pytest.mark.parametrize(
    ("fields", "param", "model"),
    [
        ({"temperature": -1}, "temperature", "puppet"),
        ({"stop_token_ids": [10**6]}, "stop_token_ids", "puppet"),  # which only the worker can refuse
        ({"model": 'gpt"\n4'}, "model", 'gpt"\n4'),
    ],
)
def test_a_refusal_has_its_param_and_model(puppet, fields, param, model):
    line = line_for(puppet, chat("cueplain", **fields))
    assert (line["param"], line["model"]) == (param, model)
    assert "gpt" not in puppet.get("/metrics").text


@pytest.mark.parametrize(
    ("header", "trace_id"),
    [
        (f"00-{TRACE}-00f067aa0ba902b7-01", TRACE),
        (f"01-{TRACE}-00f067aa0ba902b7-00-later", TRACE),
        (f"00-{'0' * 32}-00f067aa0ba902b7-01", None),
        (TRACE, None),
    ],
)
def test_a_valid_traceparent_gives_the_trace_id(puppet, header, trace_id):
    assert line_for(puppet, chat("cueplain"), traceparent=header).get("trace_id") == trace_id
