"""POST /tokenize and /detokenize, and GET /tokenizer_info, in vLLM's shape"""

from flask import Blueprint, Response, request
from marshmallow import fields

from app.apis.chat import ChatMessage, Conversation, chat_of
from app.apis.endpoint import post
from app.apis.fields import MAX_MESSAGES, Body, Boolean, Items, TokenIds
from app.apis.openai_common import token_text
from app.context import current_context
from app.json_output import json_response
from workers.errors import RequestError
from workers.messages import Detokenize, Json, Tokenize, Tokens

routes = Blueprint("tokens", __name__)


class TokenizeBody(Conversation):
    model, prompt = fields.String(), fields.String()
    messages = Items(ChatMessage, MAX_MESSAGES, least=1)
    add_special_tokens = Boolean(load_default=True)
    return_token_strs = Boolean()


class DetokenizeBody(Body):
    model = fields.String()
    tokens = TokenIds(required=True)


def look_up(model: str | None, task: Tokenize | Detokenize) -> Tokens:
    return current_context().submit(model, task).result(Tokens)


@post(routes, "/tokenize", schema=TokenizeBody())
def tokenize(body: Json) -> Response:
    """The tokens that a prompt, or a conversation with its tools, would have."""
    if ("prompt" in body) == ("messages" in body):
        raise RequestError("prompt: give either prompt or messages.", "prompt")
    prompt = body["prompt"] if "prompt" in body else chat_of(body)
    tokens = look_up(body.get("model"), Tokenize(prompt, body["add_special_tokens"]))
    service = current_context().service
    reply = {"count": len(tokens.ids), "tokens": tokens.ids}
    reply["max_model_len"] = service.facts(service.resolve_model(body.get("model"))).context_length
    return json_response(
        reply | ({"token_strs": list(map(token_text, tokens.pieces))} if body.get("return_token_strs") else {})
    )


@post(routes, "/detokenize", schema=DetokenizeBody())
def detokenize(body: Json) -> Response:
    """The text of some tokens, markers included."""
    pieces = look_up(body.get("model"), Detokenize(body["tokens"])).pieces
    return json_response({"prompt": b"".join(pieces).decode(errors="replace")})


@routes.get("/tokenizer_info")
def tokenizer_info() -> Response:
    """What lm-eval asks for before it uses /tokenize. With several models, add ?model=NAME."""
    service = current_context().service
    facts = service.facts(service.resolve_model(request.args.get("model")))
    return json_response({"model_max_length": facts.context_length, "eos_token": facts.eos_token})
