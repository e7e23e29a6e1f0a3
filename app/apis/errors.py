"""An error as each family of clients expects it."""

from flask import Response, request

from app.json_output import json_response
from workers.errors import RequestError
from workers.messages import Json

_TYPES = {401: "authentication_error", 403: "permission_error", 404: "not_found_error", 429: "rate_limit_error"}
_OPENAI_TYPES = _TYPES | {500: "server_error", 503: "server_error"}
_ANTHROPIC_TYPES = _TYPES | {500: "api_error", 503: "overloaded_error"}
_RETRY = {"Retry-After": "1"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: _RETRY, 500: {"x-should-retry": "false"}, 503: _RETRY}


def openai_error(error: RequestError) -> Json:
    kind = _OPENAI_TYPES.get(error.status, "invalid_request_error")
    return {"error": {"message": error.message, "type": kind, "param": error.param, "code": error.code}}


def anthropic_error(error: RequestError) -> Json:
    kind = _ANTHROPIC_TYPES.get(error.status, "invalid_request_error")
    # This shape has no code, so clients that shorten a conversation look for Anthropic's own words.
    lead = "prompt is too long: " if error.code == "context_length_exceeded" else ""
    return {"type": "error", "error": {"type": kind, "message": lead + error.message}}


def error_response(error: RequestError) -> Response:
    is_anthropic = request.path.startswith("/v1/messages") or "anthropic-version" in request.headers
    response = json_response((anthropic_error if is_anthropic else openai_error)(error), error.status)
    response.headers.update(_HEADERS.get(error.status, {}))
    return response
