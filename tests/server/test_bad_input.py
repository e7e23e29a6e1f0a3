"""Whatever is sent, the answer is a reply or a 4xx that names the cause, and the worker lives."""

import json
from functools import reduce

import pytest
from marshmallow.fields import Raw

from app.apis import endpoint, fields
from app.apis.chat import ChatBody
from app.apis.completions import CompletionBody
from app.apis.messages_input import MessagesBody
from app.apis.responses_input import ResponsesBody
from tests.support.scripts import COUNT, TOOLS, chat, raw, tool
from tests.support.wires import MESSAGES_TOOLS, RESPONSES_TOOLS, refused

CHAT, RAW, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"
EMBED, RERANK = "/v1/embeddings", "/v1/rerank"
GOOD = {
    CHAT: chat("cueplain"),
    RAW: raw("cueraw"),
    RESPONSES: {"input": "Say cueplain"},
    MESSAGES: chat("cueplain"),
    EMBED: {"input": "a"},
    RERANK: {"query": "a", "documents": ["b"]},
    "/tokenize": chat("a"),
    "/detokenize": {},
}
SCHEMAS = {CHAT: ChatBody, RAW: CompletionBody, RESPONSES: ResponsesBody, MESSAGES: MessagesBody}
USER = {"role": "user", "content": "a"}
URL = "http://127.0.0.1/picture.png"


@pytest.fixture(autouse=True)
def _the_worker_lives(puppet):
    before = [worker["pid"] for worker in puppet.workers()]
    yield
    assert [worker["pid"] for worker in puppet.workers()] == before


def send(server, path, data):
    response = server.request("POST", path, data=data)
    return response.status_code, response.json().get("error") or {}


def nested(levels):
    return reduce(lambda inner, _: {"items": inner}, range(levels - 1), {})


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


def many_tools(count):
    return [{"type": "function", "name": f"t{i}"} for i in range(count)]


OVER_A_LIMIT = {
    "messages": (CHAT, {"messages": [USER] * (fields.MAX_MESSAGES + 1)}, "10000"),
    "turns": (MESSAGES, {"messages": [USER] * (fields.MAX_MESSAGES + 1)}, "10000"),
    "items": (RESPONSES, {"input": [USER] * (fields.MAX_MESSAGES + 1)}, "10000"),
    "parts": (CHAT, {"messages": user(*[{}] * (fields.MAX_CONTENT_PARTS + 1))}, "1000"),
    "n": (CHAT, {"n": fields.MAX_CHOICES + 1}, "128"),
    "prompts": (RAW, {"prompt": ["a"] * (fields.MAX_PROMPTS + 1)}, "2048"),
    "prompts times n": (RAW, {"prompt": ["a"] * 17, "n": 128}, "2048"),
    "inputs": (EMBED, {"input": ["a"] * (fields.MAX_PROMPTS + 1)}, "2048"),
    "documents": (RERANK, {"documents": ["a"] * (fields.MAX_PROMPTS + 1)}, "2048"),
    "stops": (CHAT, {"stop": ["a"] * (fields.MAX_STOPS + 1)}, "256"),
    "stop sequences": (MESSAGES, {"stop_sequences": ["a"] * (fields.MAX_STOPS + 1)}, "256"),
    "stop tokens": (CHAT, {"stop_token_ids": [1] * (fields.MAX_STOPS + 1)}, "256"),
    "stop length": (CHAT, {"stop": "a" * (fields.MAX_STOP_CHARS + 1)}, "1024"),
    "tools": (CHAT, {"tools": [tool(f"t{i}") for i in range(fields.MAX_TOOLS + 1)]}, "512"),
    "functions": (
        RESPONSES,
        {"tools": [{"type": "namespace", "name": n, "tools": many_tools(300)} for n in "ab"]},
        "512",
    ),
    "tool name": (CHAT, {"tools": [tool("t" * 129)]}, "128"),
    "schema": (CHAT, {"structured_outputs": {"json": {"title": "a" * fields.MAX_SCHEMA_BYTES}}}, "524288"),
    "grammar": (CHAT, {"structured_outputs": {"regex": "a" * (fields.MAX_SCHEMA_BYTES + 1)}}, "524288"),
    "options": (CHAT, {"structured_outputs": {"choice": ["a"] * 10_001}}, "10000"),
    "top_logprobs": (CHAT, {"logprobs": True, "top_logprobs": fields.MAX_TOP_LOGPROBS + 1}, "20"),
    "token ids": ("/detokenize", {"tokens": [1] * (fields.MAX_TOKEN_IDS + 1)}, "1048576"),
    "depth": (CHAT, {"metadata": nested(endpoint.MAX_JSON_DEPTH)}, "100 levels"),
    "depth in a string": (CHAT, {"structured_outputs": {"json": json.dumps(nested(101))}}, "100 levels"),
    "nodes": (CHAT, {"metadata": [[]] * endpoint.MAX_JSON_NODES}, "200000"),
}


@pytest.mark.parametrize("name", OVER_A_LIMIT)
def test_each_limit_is_named(puppet, name):
    path, extra, limit = OVER_A_LIMIT[name]
    with refused() as error:
        puppet.post(path, GOOD[path] | extra)
    assert limit in error["message"]


def test_a_request_at_the_limits_is_served(puppet):
    stops = [f"{i:x>{fields.MAX_STOP_CHARS}}" for i in range(fields.MAX_STOPS)]
    puppet.both(chat("cueplain", stop=stops, metadata=nested(endpoint.MAX_JSON_DEPTH - 1)), content=COUNT)


@pytest.mark.parametrize("is_chunked", [False, True])
def test_the_body_limit(puppet, is_chunked):
    def padded(size):
        data = json.dumps(GOOD[CHAT]).encode().ljust(size)
        return iter([data[:9], data[9:]]) if is_chunked else data

    assert send(puppet, CHAT, padded(16 << 20)) == (200, {})
    status, error = send(puppet, CHAT, padded((16 << 20) + 1))
    assert (status, error["code"]) == (413, "body_too_large")


@pytest.mark.parametrize(
    "data",
    [
        *(b"", b"{", b"[]", b"null", b'{"prompt": "\xff"}', b'{"prompt": "a\0"}', b'{"prompt": "\\ud83d"}'),
        *(b'{"\\udc00": 1}', b'{"temperature": NaN}', b'{"top_p": -Infinity}', b'{"top_p": 1e999}'),
        pytest.param(b"[" * 100_000, id="brackets"),
        pytest.param(b'{"seed": %s}' % (b"9" * 5000), id="digits"),
    ],
)
def test_what_is_not_json(puppet, data):
    status, error = send(puppet, RAW, data)
    assert (status, error["code"]) == (400, "invalid_json")


def test_a_latin_1_body_is_told_which_byte_is_not_utf_8(puppet):
    _, error = send(puppet, RAW, '{"prompt": "café"}'.encode("latin-1"))
    assert "byte 0xe9 in position 15" in error["message"]


@pytest.mark.parametrize("path", SCHEMAS)
def test_odd_values_in_every_field(puppet, path):
    odd = [-1, 0, 2**63, 1e308, 5e-324, True, "", "\0", [], [None], [[]], [2**63], [{"type": []}], {}, {"type": {}}]
    tried_in_chat = {} if path == CHAT else ChatBody._declared_fields
    for name, field in SCHEMAS[path]._declared_fields.items():
        if field is tried_in_chat.get(name) or isinstance(field, fields.Unsupported | Raw):
            continue
        for value in odd:
            body = GOOD[path] | {"max_output_tokens" if path == "/v1/responses" else "max_tokens": 2, name: value}
            response = puppet.request("POST", path, json=body)
            assert response.status_code in (200, 400, 404), (name, value, response.text)
            assert response.ok or name.split("_")[0] in response.json()["error"]["message"], (name, value)


@pytest.mark.parametrize("path", SCHEMAS)
def test_null_means_absent_and_unknown_fields_pass(puppet, path):
    body = dict.fromkeys(SCHEMAS[path]().fields) | GOOD[path] | {"from_the_future": {"a": 1}}
    assert COUNT in puppet.post(path, body).text


def test_no_op_values(puppet):
    no_ops = {"n": 1.0, "best_of": 1, "stop": [""], "top_k": -1, "tools": [], "tool_choice": "none", "logit_bias": {}}
    no_ops |= {"logprobs": False, "top_logprobs": 0, "modalities": ["text"], "functions": [], "echo": False}
    no_ops |= {"response_format": {"type": "text"}, "structured_outputs": {}, "mirostat": 0, "repeat_penalty": 1.0}
    puppet.both(chat("cueplain", **no_ops, user="me", store=True, metadata={"a": "b"}), content=COUNT)


@pytest.mark.parametrize(
    ("path", "name", "value"),
    [
        *((RAW, "prompt", value) for value in ("", [], [""], [[]], [-1], [10**6], [2**63], [1, "a"], [True])),
        *((CHAT, "logit_bias", {key: 1}) for key in ("-1", "1000000", "9" * 30, "one")),
        *((CHAT, "stop_token_ids", [token]) for token in (-1, 10**6)),
        *(("/detokenize", "tokens", [token]) for token in (-1, 10**6, 2**63)),
        *((CHAT, "max_tokens", value) for value in (0, -1, 1.5, 1e30, "5", True)),
        (CHAT, "messages", []),
        (CHAT, "temperature", "NaN"),
        (CHAT, "seed", 2**64),
        (RESPONSES, "input", []),
    ],
)
def test_a_value_out_of_range_is_named(puppet, path, name, value):
    with refused() as error:
        puppet.post(path, GOOD[path] | {name: value})
    assert error["param"].startswith(name)


@pytest.mark.parametrize(
    "text",
    [
        *('{"city": "\\ud83d"}', '{"\\udc00": 1}', '{"a": NaN, "b": 1e999}', '{"a": "\\u0000"}', "\0", '{"cut', "[1]"),
        pytest.param('{"a": %s}' % ("9" * 400), id="digits"),
        pytest.param('{"a":' * 400 + "1" + "}" * 400, id="deep"),
    ],
)
def test_odd_text_in_a_conversation_is_only_text(puppet, text):
    ask = {"role": "user", "content": "Say cueplain"}
    call = {"name": "weather", "arguments": text}
    turns = [USER, {"role": "assistant", "tool_calls": [{"function": call}]}, {"role": "tool", "content": "\0"}, ask]
    puppet.both({"messages": turns, "tools": TOOLS}, content=COUNT)
    items = [USER, {"type": "function_call", **call}, {"type": "function_call_output", "output": ""}, ask]
    assert COUNT in puppet.post(RESPONSES, {"input": items, "tools": RESPONSES_TOOLS}).text


def test_a_lone_surrogate_in_a_schema_string(puppet):
    with refused() as error:
        puppet.ask(chat("cueplain", structured_outputs={"json": '{"const": "\\ud83d"}'}))
    assert error["param"] == "structured_outputs.json"


IMAGE = {"type": "image", "source": {"type": "url", "url": URL}}


@pytest.mark.parametrize(
    ("path", "extra"),
    [
        (CHAT, {"messages": user({"type": "image_url", "image_url": {"url": URL}})}),
        (CHAT, {"messages": user({"type": "input_audio", "input_audio": {"data": "AA==", "format": "wav"}})}),
        (CHAT, {"messages": [USER | {"images": ["AA=="]}]}),
        (CHAT, {"modalities": ["text", "audio"]}),
        ("/tokenize", {"messages": user({"type": "file", "file": {"file_id": "1"}})}),
        (RAW, {"prompt": {"prompt_string": "a", "multimodal_data": ["AA=="]}}),
        (RESPONSES, {"input": user({"type": "input_image", "image_url": URL})}),
        (RESPONSES, {"input": user({"type": "input_audio"})}),
        (MESSAGES, {"messages": user(IMAGE), "tools": MESSAGES_TOOLS}),
        (MESSAGES, {"messages": user(IMAGE | {"type": "document"})}),
        (f"{MESSAGES}/count_tokens", {"messages": user(IMAGE)}),
        (EMBED, {"input": [{"image": URL}]}),
        (RERANK, {"documents": [{"text": "a", "image": URL}]}),
    ],
)
def test_images_and_audio(puppet, path, extra):
    with refused() as error:
        puppet.post(path, GOOD.get(path, {}) | extra)
    assert fields.TEXT_ONLY in error["message"]


@pytest.mark.parametrize(("arguments", "turns"), [("{}", 21), ("[" * 401, 1)])
def test_a_history_with_too_many_calls_or_brackets(puppet, arguments, turns):
    turn = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}] * 500}
    with refused() as error:
        puppet.post(CHAT, {"messages": [USER, *[turn] * turns]})
    assert "limit of 10000 tool calls, or of 200000 brackets" in error["message"]
