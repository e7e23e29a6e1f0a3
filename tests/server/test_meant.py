"""What a model or a client meant reaches the other side, or the request fails and says why."""

import json

import pytest

from tests.support.grammar_rig import asking_for, record
from tests.support.harness import Interrupted, Refused
from tests.support.scripts import COUNT, TOOLS, chat, raw
from workers.text import checks

STRING = {"type": "string"}
OSLO = '{"city": "Oslo", "days": 3}'
TRIP = record(city=STRING, days={"type": "integer"})
PICTURE = "data:image/png;base64,iVBORw0KGgo="


def refusal_of(server, path, body):
    with pytest.raises(Refused) as refusal:
        server.post(path, body)
    return refusal.value.status, refusal.value.error["message"]


@pytest.mark.parametrize("optional", [[], ["city"], ["city", "days"]])
def test_arguments_come_in_the_models_order(puppet, optional):
    schema = record(optional, days={"type": "integer"}, city=STRING)
    tools = [{"type": "function", "function": {"name": "weather", "parameters": schema}}]
    puppet.both(chat("cuecall", tools=tools, tool_choice="required"), calls=[("weather", OSLO)])
    if optional:
        puppet.both(chat("cuejson", **asking_for(schema)), content=OSLO)


@pytest.mark.parametrize("prefill", ['{"city":', '{\n  "city":"Oslo"', '{"city": "Oslo", "days": 3}'])
def test_a_format_goes_on_from_a_prefill(puppet, prefill):
    body = chat("cuejson", **asking_for(record(days={"const": 3}, city={"enum": ["Oslo"], "not": {"const": 1}})))
    body["messages"].append({"role": "assistant", "content": prefill})
    assert json.loads(prefill + puppet.both(body, finish="stop").content) == json.loads(OSLO)


def test_a_prefill_that_cannot_fit_its_format_is_refused(puppet):
    body = chat("cuejson", structured_outputs={"regex": "no [a-z]{2}7"})
    assert (
        puppet.both(body | {"messages": [*body["messages"], {"role": "assistant", "content": "no go"}]}).content == "7"
    )
    body["messages"].append({"role": "assistant", "content": "yes"})
    status, message = refusal_of(puppet, "/v1/chat/completions", body)
    assert status == 400 and "not the start of an answer that fits structured_outputs.regex" in message


def test_what_no_grammar_enforces_is_checked_in_both_modes(puppet):
    puppet.both(chat("cuejson", **asking_for(TRIP | {"not": record(city={"const": "Rome"}, days={})})), content=OSLO)
    missed = chat("cuejson", n=2, **asking_for(TRIP | {"not": record(city={"const": "Oslo"}, days={})}))
    with pytest.raises(Refused, match="answer failed the check against its schema") as refusal:
        puppet.ask_all(missed)
    with pytest.raises((Interrupted, Refused)) as interruption:  # a status, if nothing has been sent by then
        puppet.ask_all(missed, stream=True)
    assert refusal.value.status == 422 and interruption.value.error == refusal.value.error
    puppet.both(missed | {"n": 1, "max_tokens": 12}, finish="length")


@pytest.mark.parametrize("api", ["responses", "messages"])
def test_a_miss_is_an_error_in_the_other_apis_too(puppet, api):
    body = {"input" if api == "responses" else "messages": chat("cuejson")["messages"]}
    body["structured_outputs"] = {"json": TRIP | {"not": record(city={"const": "Oslo"}, days={})}}
    assert refusal_of(puppet, f"/v1/{api}", body)[0] == 422
    last = puppet.request("POST", f"/v1/{api}", json=body | {"stream": True}).text
    assert "failed the check" in last and "response.completed" not in last and "end_turn" not in last


@pytest.mark.parametrize("stream", [False, True])
def test_a_miss_is_not_counted_as_finished(puppet, stream):
    missed = chat("cuejson", **asking_for(TRIP | {"not": record(city={"const": "Oslo"}, days={})}))
    before = puppet.metric("vllm:request_success_total"), puppet.metric("lastword_endings_total")
    with pytest.raises((Interrupted, Refused), match="failed the check"):
        puppet.ask(missed, stream=stream)
    assert (puppet.metric("vllm:request_success_total"), puppet.metric("lastword_endings_total")) == before


def test_a_pattern_that_never_ends_fails_only_its_own_request(puppet):
    pid = puppet.workers()[0]["pid"]
    hostile = {"const": "a" * 60 + "!", "pattern": "^(?=(a*)*\\1b)"}
    with pytest.raises(Refused, match="failed the check") as refusal:
        puppet.ask(raw("cueraw", structured_outputs={"json": hostile}))
    assert (refusal.value.status, puppet.workers()[0]["pid"]) == (422, pid)


def test_a_check_that_never_ends_is_stopped(monkeypatch):
    monkeypatch.setattr(checks, "CPU_SECONDS", 1)
    steps = {f"s{n}": {"oneOf": [{"items": {"$ref": f"#/$defs/s{n + 1}"}}] * 2} for n in range(60)}
    schema = {"$ref": "#/$defs/s0", "$defs": steps | {"s60": {}}}
    assert checks.first_fault([({}, ["1"]), (schema, ["[" * 60 + "]" * 60])]) == (
        1,
        "checking it takes more than 1 s of CPU, or too much memory",
    )


def seeing_an_image(api, place):
    """A conversation with an image in a tool's `result`, an `earlier` turn of the user's, or the `latest`."""
    image = {
        "chat/completions": {"type": "image_url", "image_url": {"url": PICTURE}},
        "responses": {"type": "input_image", "image_url": PICTURE},
        "messages": {"type": "image", "source": {"type": "url", "url": PICTURE}},
    }[api]
    first, result, last = ([image] * (place == each) for each in ("earlier", "result", "latest"))
    call = {"id": "c", "name": "clock"}
    exchange = {
        "chat/completions": [
            {"role": "assistant", "tool_calls": [{"id": "c", "function": call}]},
            {"role": "tool", "tool_call_id": "c", "content": result},
        ],
        "responses": [
            {"type": "function_call", "call_id": "c", "name": "clock"},
            {"type": "function_call_output", "call_id": "c", "output": result},
        ],
        "messages": [
            {"role": "assistant", "content": [{"type": "tool_use", **call}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": result}]},
        ],
    }[api]
    ask = [{"type": "text", "text": "Say cueplain"}]
    turns = [{"role": "user", "content": ask + first}, *exchange, *[{"role": "user", "content": last}] * bool(last)]
    return {"input" if api == "responses" else "messages": turns}


@pytest.mark.parametrize("api", ["chat/completions", "responses", "messages"])
def test_only_an_image_in_the_latest_turn_is_refused(puppet, api):
    for place in ("result", "earlier"):
        assert COUNT in puppet.post(f"/v1/{api}", seeing_an_image(api, place)).text
    status, message = refusal_of(puppet, f"/v1/{api}", seeing_an_image(api, "latest"))
    assert status == 400 and "[3].content[0].type: This server takes text only" in message


@pytest.mark.parametrize("api", ["chat/completions", "responses", "messages"])
def test_the_latest_turn_may_be_several_messages(puppet, api):
    body = seeing_an_image(api, "latest")
    (turns,) = body.values()
    turns[:-1] = []
    turns += [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "What is in it?"}]
    status, message = refusal_of(puppet, f"/v1/{api}", body)
    assert status == 400 and "[0].content[0].type: This server takes text only" in message
    turns += [{"role": "assistant", "content": "I cannot see it."}, {"role": "user", "content": "Say cueplain"}]
    assert COUNT in puppet.post(f"/v1/{api}", body).text


def test_a_conversation_goes_on_after_an_image_that_a_tool_attached_as_the_user(puppet):
    body = seeing_an_image("responses", "latest")
    body["input"] += [{"role": "user", "content": "Say cueplain"}]
    assert COUNT in puppet.post("/v1/responses", body).text


def test_the_model_is_told_of_the_image(puppet):
    tokens = puppet.post("/tokenize", seeing_an_image("chat/completions", "result")).json()["tokens"]
    assert "<tool_response>[An image or a file was here." in puppet.post("/detokenize", {"tokens": tokens}).text


@pytest.mark.parametrize(
    ("message", "words"),
    [
        ({"role": "user", "contents": "Hi"}, "content: Missing, and contents is not"),
        ({"role": "assistant", "Content": "Hi"}, "content: Missing, and Content is not"),
        ({"role": "tool", "text": "Hi"}, "content: Missing, and text is not"),
        ({"role": "tool", "tool_call_id": "a", "output": "Hi"}, "content: Missing, and output is not"),
        ({"role": "tool", "tool_call_id": "a", "result": 0}, "content: Missing, and result is not"),
        ({"role": "system", "body": "Hi"}, "content: Missing"),
        ({"role": "user", "content": [{"type": "text", "content": "Hi"}]}, "content[0].text: Missing"),
    ],
)
def test_a_message_that_a_typo_leaves_empty_is_refused(puppet, message, words):
    status, said = refusal_of(puppet, "/v1/chat/completions", {"messages": [message]})
    assert status == 400 and f"messages[0].{words}" in said


@pytest.mark.parametrize(
    ("name", "value", "no_op"),
    [
        ("documents", [{"text": "Hi"}], []),
        ("chat_template", "{{ 1 }}", ""),
        ("top_n_sigma", 1.5, -1),
        ("dynatemp_range", 0.5, 0.0),
        ("format", "json", ""),
        ("options", {"temperature": 0}, {}),
        ("do_sample", False, True),
        ("stop_regex", "a+", []),
        ("response_schema", {"type": "object"}, {}),
        ("template", "{{ .Prompt }}", ""),
        ("raw", True, False),
        ("samplers", ["top_k"], []),
        ("reasoning_format", "none", "auto"),
        ("functions", [{"name": "clock"}], []),
    ],
)
@pytest.mark.parametrize("api", ["chat/completions", "responses", "messages"])
def test_other_servers_fields_are_refused_unless_they_change_nothing(puppet, api, name, value, no_op):
    body = {"input" if api == "responses" else "messages": chat("cueplain")["messages"]}
    assert COUNT in puppet.post(f"/v1/{api}", body | {name: no_op}).text
    status, message = refusal_of(puppet, f"/v1/{api}", body | {name: value})
    assert status == 400 and message.startswith(f"{name}: Not supported.")


@pytest.mark.parametrize(
    ("name", "value", "no_op"),
    [
        ("response_format", {"type": "json_object"}, {"type": "text"}),
        ("n", 2, 1),
        ("logprobs", True, False),
        ("max_completion_tokens", 2, None),
    ],
)
@pytest.mark.parametrize("api", ["responses", "messages"])
def test_chats_own_fields_are_refused_elsewhere_with_what_to_use(puppet, api, name, value, no_op):
    body = {"input" if api == "responses" else "messages": chat("cueplain")["messages"]}
    assert COUNT in puppet.post(f"/v1/{api}", body | {name: no_op}).text
    status, message = refusal_of(puppet, f"/v1/{api}", body | {name: value})
    assert status == 400 and message.startswith(f"{name}: Not supported. Use ")


def test_other_spellings_of_the_seed_and_the_budget_are_honoured(puppet):
    def sampled(**seed):
        return puppet.ask(raw("cueraw", temperature=100, max_tokens=12, ignore_eos=True, **seed)).content

    assert sampled(random_seed=4) == sampled(seed=4) != sampled(random_seed=5)
    response = puppet.post("/v1/responses", {"input": "Say cueplain", "max_tokens": 2}).json()
    assert response["usage"]["output_tokens"] == 2


@pytest.mark.parametrize(
    "switch",
    [
        {"think": False},
        {"enable_thinking": False},
        {"thinking": {"type": "disabled"}},
        {"reasoning": {"effort": "none"}},
    ],
)
def test_other_servers_switches_for_reasoning_are_honoured(puppet, switch):
    def tokens(**fields):
        return puppet.post("/tokenize", {"messages": chat("x")["messages"], "tools": TOOLS} | fields).json()["tokens"]

    assert tokens(**switch) == tokens(reasoning_effort="none") != tokens()


def test_more_messages_than_the_context_has_tokens_are_refused_unrendered(puppet):
    status, message = refusal_of(puppet, "/v1/chat/completions", {"messages": chat("x")["messages"] * 5000})
    assert status == 400 and "the input has more than 4096 tokens" in message
