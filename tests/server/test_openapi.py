"""tests/clients/test_schemathesis.py validates the document itself, and sends requests made from it."""

import pytest
from jsonschema import Draft202012Validator

from tests.support.scripts import TOOLS, chat
from tests.support.wires import MESSAGES_TOOLS, RESPONSES_TOOLS


@pytest.fixture(scope="module")
def document(puppet):
    return puppet.get("/openapi.json").json()


def test_routes_and_limits(document):
    assert document["paths"]["/v1/models/{name}"]["get"]["summary"] == "Describe one model."
    assert document["components"]["schemas"]["ChatBody"]["properties"]["n"]["maximum"] == 128


@pytest.mark.parametrize(
    ("path", "body", "is_valid"),
    [
        ("/v1/chat/completions", chat("a", tools=TOOLS, stop="a", unknown=1), True),
        ("/v1/chat/completions", chat("a", stop=[1]), False),
        ("/v1/completions", {"prompt": [1, 2]}, True),
        ("/v1/completions", {}, False),
        ("/v1/responses", {"input": chat("a")["messages"], "tools": [*RESPONSES_TOOLS, {"type": "web_search"}]}, True),
        ("/v1/responses", {"input": "a", "tools": [{"type": "function"}]}, False),
        ("/v1/messages", chat("a", tools=MESSAGES_TOOLS, system=[{"type": "text", "text": "a"}]), True),
        ("/v1/messages", chat("a", system=[{"type": "image", "text": "a"}]), False),
    ],
)
def test_the_document_and_the_server_agree(puppet, document, path, body, is_valid):
    schema = document["paths"][path]["post"]["requestBody"]["content"]["application/json"]["schema"]
    assert Draft202012Validator(schema | {"components": document["components"]}).is_valid(body) is is_valid
    assert puppet.request("POST", path, json=body).ok is is_valid
