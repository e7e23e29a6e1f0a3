"""POST /v1/embeddings and /v1/rerank"""

import base64
import math
import secrets
from array import array
from collections.abc import Sequence

from flask import Blueprint, Response
from marshmallow import fields

from app.apis.endpoint import post
from app.apis.fields import (
    MAX_PROMPTS,
    TEXT_ONLY,
    Body,
    Boolean,
    Either,
    Inputs,
    Integer,
    Items,
    Unsupported,
    ignored,
    one_of,
)
from app.context import current_context
from app.json_output import json_response
from workers.messages import TRAINED_LENGTH, Embed, Json, Rerank, Vectors
from workers.pool.handle import JobHandle

routes = Blueprint("embeddings", __name__)


class PoolingBody(Body):
    model = fields.String()
    truncate = Either({bool: Boolean(), str: one_of("END", "NONE")})  # as Ollama and TEI, and as Cohere
    truncate_prompt_tokens = Integer(TRAINED_LENGTH)
    truncation_side, truncation_direction = Unsupported("right"), Unsupported("right", "Right")


class EmbeddingBody(PoolingBody):
    input = Inputs(required=True)
    encoding_format = one_of("float", "base64")
    dimensions = Integer(1)
    add_special_tokens = Boolean(load_default=True)
    user = ignored()


class Document(Body):
    image = Unsupported(why=TEXT_ONLY)
    text = fields.String(required=True)


class RerankBody(PoolingBody):
    query = fields.String(required=True)
    documents = Items(
        Either({str: fields.String(), dict: fields.Nested(Document)}), MAX_PROMPTS, least=1, required=True
    )
    top_n = Integer()
    return_documents = Boolean(load_default=False)
    max_tokens_per_doc = Integer(0)


@post(routes, "/v1/embeddings", schema=EmbeddingBody())
def embeddings(body: Json) -> Response:
    """Embed each input as a vector of length 1."""
    task = Embed(body["input"], body.get("dimensions"), _truncate(body), body["add_special_tokens"])
    handle = current_context().submit(body.get("model"), task)
    as_text = body.get("encoding_format") == "base64"
    data = [
        {
            "object": "embedding",
            "index": i,
            "embedding": base64.b64encode(row).decode() if as_text else array("f", row).tolist(),
        }
        for i, row in enumerate(handle.result(Vectors).rows)
    ]
    return json_response({"object": "list", "data": data, **_summary(handle)})


@post(routes, "/v1/rerank", "/v2/rerank", schema=RerankBody())
def rerank(body: Json) -> Response:
    """Order documents by their relevance to a query."""
    texts = tuple(document if isinstance(document, str) else document["text"] for document in body["documents"])
    handle = current_context().submit(
        body.get("model"), Rerank(body["query"], texts, _truncate(body), body.get("max_tokens_per_doc"))
    )
    scores = [_relevance(array("f", row)) for row in handle.result(Vectors).rows]
    best = sorted(range(len(texts)), key=lambda index: -scores[index])[: body.get("top_n") or None]
    results = [
        {"index": i, "relevance_score": scores[i]}
        | ({"document": {"text": texts[i]}} if body["return_documents"] else {})
        for i in best
    ]
    return json_response({"id": f"rerank-{secrets.token_hex(12)}", "results": results, **_summary(handle)})


def _truncate(body: Json) -> int | None:
    if tokens := body.get("truncate_prompt_tokens"):
        return int(tokens)
    return TRAINED_LENGTH * (body["truncate"] in (True, "END")) if "truncate" in body else None


def _relevance(outputs: Sequence[float]) -> float:
    """From 0 to 1, which clients' thresholds assume. One output is a logit; of a yes and a no, yes is a probability."""
    return (1 + math.tanh(outputs[0] / 2)) / 2 if len(outputs) == 1 else outputs[0]


def _summary(handle: JobHandle) -> Json:
    return {"model": handle.model, "usage": dict.fromkeys(("prompt_tokens", "total_tokens"), handle.prompt_tokens)}
