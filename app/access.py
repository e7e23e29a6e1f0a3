"""Who may make a request: keys, and for a server without keys, which web pages."""

import ipaddress
from contextlib import suppress
from urllib.parse import urlsplit

from flask import Request

from app.keys import ANONYMOUS, Key
from app.service import Service
from workers.errors import RequestError

# The page itself holds no data, and must load in order to ask for the key.
_OPEN_ENDPOINTS = ("status.health", "status.ready", "status.page", "static")


def identify(service: Service, request: Request) -> Key:
    if request.endpoint in _OPEN_ENDPOINTS:
        return ANONYMOUS
    if not service.keyring and (origin := request.headers.get("Origin")) and not _is_own(origin, request, service):
        message = "A page on another origin cannot call a server that has no API key."
        raise RequestError(message, code="cross_origin", status=403)
    scheme, _, bearer = request.headers.get("Authorization", "").partition(" ")
    return service.keyring.identify(bearer.strip() * (scheme.lower() == "bearer"), request.headers.get("x-api-key", ""))


def authorize(key: Key, request: Request) -> None:
    if key.metrics_only and request.endpoint != "status.scrape":
        raise RequestError("This key opens /metrics only.", code="metrics_only_key", status=403)


def _is_own(origin: str, request: Request, service: Service) -> bool:
    """Any site can point its own name at 127.0.0.1, so on loopback a matching Host is not enough."""
    with suppress(ValueError):
        url = urlsplit(origin)
        if url.netloc == request.headers.get("Host"):
            name = url.hostname or ""
            return service.settings.allow_no_key or name == "localhost" or ipaddress.ip_address(name).is_loopback
    return False
