"""What every POST route has in common: admission, and reading and checking the body."""

import functools
from collections.abc import Callable
from typing import Any

import orjson
from flask import Blueprint, Response, request
from marshmallow import Schema, ValidationError

from app.context import current_context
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
            context = current_context()
            body = _parse(context.admit(lambda: _read_body(context.service.settings.max_body_mb)))
            context.log.model = context.service.model_for_log(body.get("model"))
            if unknown := body.keys() - known:
                context.log.notes["unknown_fields"] = [name[:64] for name in sorted(unknown)[:_MOST_NAMES_LOGGED]]
            try:
                return view(schema.load(body))
            except ValidationError as error:
                raise _first_problem(error.messages) from None

        handle.__dict__.update(schema=schema)
        for path in paths:
            routes.post(path)(handle)
        return view

    return register


def _read_body(most_mb: int) -> bytes:
    length, most = request.content_length or 0, most_mb << 20
    try:
        raw = request.stream.read(most + 1) if length <= most else b""  # a chunked body does not state its length
    except TimeoutError:
        raise _incomplete("arrived too slowly") from None
    except Exception:  # gunicorn has an exception of its own for each way in which a body can break off
        raise _incomplete("did not arrive whole") from None
    if max(length, len(raw)) > most:
        raise RequestError(f"The body is over the limit of {most_mb} MB.", code="body_too_large", status=413)
    if len(raw) < length:
        raise _incomplete(f"ended after {len(raw)} of its {length} bytes")
    return raw


def _incomplete(how: str) -> RequestError:
    return RequestError(f"The body {how}.", code="incomplete_body")


def _parse(raw: bytes) -> Json:
    try:
        body = orjson.loads(raw.decode("utf-8-sig"))
    except ValueError as error:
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
