"""The routes that only report: models, probes, metrics and the page. None of them calls a worker."""

import time
from datetime import UTC, datetime

from flask import Blueprint, Response, current_app
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from app import metrics
from app.context import current_context
from app.json_output import json_response
from workers.errors import unavailable
from workers.messages import Json
from workers.model_file import ModelFile
from workers.plan import Allocation

routes = Blueprint("status", __name__)
_STARTED = int(time.time())
_PAGE_POLICY = "default-src 'self'; img-src 'self' data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"


@routes.get("/v1/models")
def models() -> Response:
    """List the names that requests may use."""
    return json_response({"object": "list", "data": list(map(_model, current_context().service.models))})


@routes.get("/v1/models/<path:name>")
def model(name: str) -> Response:
    """Describe one model."""
    return json_response(_model(name))


def _model(name: str) -> Json:
    service = current_context().service
    facts = service.facts(root := service.resolve_model(name))
    standard = {"id": name, "object": "model", "created": _STARTED, "owned_by": "lastword"}
    created_at = datetime.fromtimestamp(_STARTED, UTC)
    standard |= {"type": "model", "display_name": name, "created_at": created_at}  # as Anthropic's SDK reads it
    return standard | {"root": root, "max_model_len": facts.context_length, "task": facts.task}


@routes.get("/health")
def health() -> Response:
    """200 unless only a restart can help. Workers that die are replaced from within."""
    if current_context().service.pool.needs_restart:
        raise unavailable("A model has no worker, and its file was overwritten. Restart the server.", "not_ready")
    return json_response({"status": "ok"})


@routes.get("/ready")
def ready() -> Response:
    """200 while every model has a worker that answers, and the server is not shutting down."""
    if not current_context().service.pool.is_ready:
        raise unavailable("A model has no worker, or the server is shutting down.", "not_ready")
    return json_response({"status": "ready"})


@routes.get("/status")
def status() -> Response:
    """Each worker's placement, queue and cache."""
    workers = [
        {"model": link.plan.name, "replica": link.plan.replica, "gpus": link.plan.gpus, "cores": link.plan.cores}
        | {"file": _file(link.plan.file), **_allocation(link.plan.allocation)}
        | {"pid": link.ready.pid, **vars(link.ready.facts), **metrics.worker_state(link)}
        for link in current_context().service.pool.links
        if link.ready
    ]
    return json_response({"workers": workers})


def _file(file: ModelFile) -> Json:
    return {
        "path": file.path,
        "bytes": file.size_bytes,
        "modified": datetime.fromtimestamp(file.modified_ns / 1e9, UTC),
    }


def _allocation(allocation: Allocation) -> Json:
    return {
        "gpu_layers": allocation.offload.layers,
        "cpu_expert_layers": len(allocation.offload.cpu_expert_layers),
        "max_running": allocation.max_running,
        "memory": {place: usage._asdict() for place, usage in allocation.usage.items()},
        "host_cache_bytes": allocation.host_cache_bytes,
        "warnings": allocation.notes,
    }


@routes.get("/metrics")
def scrape() -> Response:
    """Metrics in Prometheus's text format."""
    return Response(metrics.scrape(current_context().service.pool.links), content_type=CONTENT_TYPE_PLAIN_0_0_4)


@routes.get("/")
def page() -> Response:
    """A page to try the server in a browser."""
    response = current_app.send_static_file("index.html")
    response.headers["Content-Security-Policy"] = _PAGE_POLICY
    return response
