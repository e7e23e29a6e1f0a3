"""What every POST route has in common: admission, and reading and checking the body."""

import codecs
import functools
from collections.abc import Callable
from typing import Any

import orjson
from flask import Blueprint, Response, request
from marshmallow import Schema, ValidationError

from app.exchange import current_exchange
from workers.errors import RequestError
from workers.messages import Json

MAX_JSON_DEPTH = 100
MAX_JSON_NODES = 200_000  # objects and lists; each costs far more to check than its bytes cost to send
_MOST_NAMES_LOGGED = 16

View = Callable[[Json], Response]


def post(routes: Blueprint, *paths: str, schema: Schema) -> Callable[[View], View]:
    """Route `paths` to a view that takes the body as `schema` has loaded it."""
    known = {field.data_key or name for name, field in schema.fields.items()}

    def register(view: View) -> View:
        @functools.wraps(view)
        def handle() -> Response:
            exchange = current_exchange()
            exchange.admit()
            body = _read_body(exchange.service.settings.max_body_mb)
            if unknown := body.keys() - known:
                exchange.notes["unknown_fields"] = [name[:64] for name in sorted(unknown)[:_MOST_NAMES_LOGGED]]
            try:
                return view(schema.load(body))
            except ValidationError as error:
                raise _first_problem(error.messages) from None

        handle.__dict__.update(schema=schema)
        for path in paths:
            routes.post(path)(handle)
        return view

    return register


def _read_body(most_mb: int) -> Json:
    too_large = RequestError(f"The body is over the limit of {most_mb} MB.", code="body_too_large", status=413)
    if (request.content_length or 0) > most_mb << 20:
        raise too_large
    try:
        raw = request.stream.read((most_mb << 20) + 1)  # a chunked body does not state its length
    except Exception:  # gunicorn has an exception of its own for each way in which a body can break off
        raise RequestError("The body did not arrive whole.", code="incomplete_body") from None
    if len(raw) > most_mb << 20:
        raise too_large
    try:
        body = orjson.loads(raw.removeprefix(codecs.BOM_UTF8))
    except orjson.JSONDecodeError as error:
        raise RequestError(f"The body is not JSON in UTF-8: {error}.", code="invalid_json") from None
    if not isinstance(body, dict):
        raise RequestError("The body must be a JSON object.", code="invalid_json")
    if raw.count(b"{") + raw.count(b"[") > MAX_JSON_DEPTH:
        check_structure(body)
    return body


def check_structure(body: Json) -> None:
    level: list[Any] = [body]
    nodes = 1
    for _ in range(MAX_JSON_DEPTH):
        children = (child for node in level for child in (node.values() if type(node) is dict else node))
        if not (level := [child for child in children if type(child) in (dict, list)]):
            return
        if (nodes := nodes + len(level)) > MAX_JSON_NODES:
            raise RequestError(
                f"The body is over the limit of {MAX_JSON_NODES} objects and lists.", code="invalid_json"
            )
    raise RequestError(f"The body nests deeper than the limit of {MAX_JSON_DEPTH} levels.", code="invalid_json")


def _first_problem(problems: Any) -> RequestError:
    path = ""
    while not isinstance(problems, str):
        if isinstance(problems, dict):
            step, problems = next(iter(problems.items()))
            path += f"[{step}]" if isinstance(step, int) else "" if step == "_schema" else f".{step[:64]}"
        else:
            problems = problems[0]
    path = path.removeprefix(".")
    return RequestError(f"{path}: {problems}" if path else problems, path or None)
