"""Build the Flask app: routes, and what happens before and after each."""

import logging

from flask import Flask, Response, g, request
from werkzeug.exceptions import HTTPException

from app import access, metrics
from app.apis import chat, completions, embeddings, messages, openapi, responses, status, tokens
from app.apis.errors import error_response
from app.context import RequestContext, current_context
from app.keys import Keyring
from app.service import Service
from app.settings import Settings
from workers.errors import RequestError, interrupted
from workers.pool.run_directory import RunDirectory

log = logging.getLogger("lastword.server")
_APIS = (chat, completions, responses, messages, embeddings, tokens, status, openapi)


def create_app(settings: Settings, keyring: Keyring, directory: RunDirectory) -> Flask:
    service = Service(settings.server, keyring, directory)
    metrics.open_files(directory.plans[0].name)
    app = Flask("app")
    app.url_map.strict_slashes = False
    for api in _APIS:
        app.register_blueprint(api.routes)

    @app.before_request
    def begin() -> None:
        context = g.context = RequestContext(service, request)
        context.key = access.identify(service, request)
        context.log.key_name = context.key.name
        access.authorize(context.key, request)

    @app.after_request
    def finish(response: Response) -> Response:
        context = current_context()
        response.headers["X-Request-ID"] = context.log.request_id
        response.headers["X-Content-Type-Options"] = "nosniff"
        if not response.is_streamed:
            context.before_last_write(sum(map(len, response.response)))
        response.direct_passthrough = False  # or a file's response would skip the call below
        response.call_on_close(lambda: context.close(response.status_code))
        return response

    @app.errorhandler(Exception)
    def refuse(error: Exception) -> Response:
        if isinstance(error, HTTPException):
            code = error.name.lower().replace(" ", "_")
            failure = RequestError(
                f"{request.method} {request.path[:200]}: {error.name}.", None, code, error.code or 400
            )
        elif isinstance(error, RequestError):
            failure = error
        else:
            log.error("A request failed", exc_info=error)
            failure = interrupted("The server failed on this request.", "internal_error")
        current_context().log.error = failure
        response = error_response(failure)
        if allowed := getattr(error, "valid_methods", None):
            response.headers["Allow"] = ", ".join(allowed)
        return response

    return app
