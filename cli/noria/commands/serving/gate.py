"""Who may call the server, and how it says no."""

import hmac
import ipaddress
import json
from collections.abc import Collection, Mapping
from typing import Any

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

OPEN_PATH = "/health"
_TYPES = {401: "authentication_error", 403: "permission_error", 404: "not_found_error", 429: "rate_limit_error"}


def json_response(content: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(json.dumps(content, separators=(",", ":")), status, headers, "application/json")


class Refusal(Exception):
    def __init__(self, status: int, message: str, code: str | None = None, field: str | None = None) -> None:
        kind = "server_error" if status >= 500 else _TYPES.get(status, "invalid_request_error")
        self.status, self.body = status, {"error": {"message": message, "type": kind, "param": field, "code": code}}

    @property
    def response(self) -> Response:
        headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(self.status)
        return json_response(self.body, self.status, headers)


def _is_own_name(host: str) -> bool:
    """A stranger's site can point its name at this machine, but cannot make a browser send an address instead."""
    name = (host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]).lower()
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return name in ("", "localhost") or name.endswith(".localhost")
    return True


class Gate:
    def __init__(self, app: ASGIApp, keys: Collection[str], origins: Collection[str], is_loopback: bool) -> None:
        self._app, self._origins = app, origins
        self._keys = [key.strip().encode() for key in keys]
        self._checks_host = is_loopback and not keys

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(scope)
        await (refusal.response if refusal else self._app)(scope, receive, send)

    def _refusal(self, scope: Scope) -> Refusal | None:
        headers = Headers(scope=scope)
        # A page may post a form to any address without asking first, so leaving out the CORS headers is not enough.
        if "origin" in headers and headers["origin"] not in self._origins and "*" not in self._origins:
            return Refusal(403, "this origin may not call the server; --cors-origin allows one", "origin_not_allowed")
        if self._checks_host and not _is_own_name(headers.get("host", "")):
            return Refusal(403, "without --api-key, call the server by its address or as localhost", "host_not_allowed")
        scheme, _, given = headers.get("authorization", "").partition(" ")
        matches = [hmac.compare_digest(given.strip().encode("latin-1"), key) for key in self._keys]
        scope["is_trusted"] = not self._keys or (scheme.lower() == "bearer" and any(matches))
        if scope["is_trusted"] or scope["path"] == OPEN_PATH:
            return None
        return Refusal(401, "send the API key as `Authorization: Bearer KEY`", "invalid_api_key")
