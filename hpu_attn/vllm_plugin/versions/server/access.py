"""Every route but the probes and metrics needs an API key, and each key has its own prefixes."""

from collections.abc import Callable
from http import HTTPStatus
from typing import Any

from starlette._utils import get_route_path
from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import Receive, Scope, Send

from hpu_attn.vllm_plugin.translation.tenants import CURRENT_TENANT, tenant_of
from hpu_attn.vllm_plugin.versions.image_caches import salted_images

_PROBES_AND_METRICS = ("/health", "/health_generate", "/ping", "/metrics", "/metrics/")


def is_guarded(scope: Scope) -> bool:
    """Whether this is a call to any route but a probe or the metrics, below any root path."""
    return scope["type"] != "lifespan" and get_route_path(scope) not in _PROBES_AND_METRICS


async def authenticate(
    _: Callable[..., Any], middleware: Any, scope: Scope, receive: Receive, send: Send
) -> None:
    """Ask for a key on every guarded route, and note whose call this is."""
    if not is_guarded(scope) or _is_preflight(scope):
        return await middleware.app(scope, receive, send)
    headers = Headers(scope=scope)
    if not middleware.verify_token(headers):
        refusal = JSONResponse({"error": "Unauthorized"}, HTTPStatus.UNAUTHORIZED)
        return await refusal(scope, receive, send)
    key = headers["Authorization"].partition(" ")[2]
    has_several_keys = len(set(middleware.api_tokens)) > 1
    previous = CURRENT_TENANT.set(tenant_of(key) if has_several_keys else None)
    try:
        return await middleware.app(scope, receive, send)
    finally:
        CURRENT_TENANT.reset(previous)


def _is_preflight(scope: Scope) -> bool:
    """A browser sends no key with one. The CORS middleware answers it, so it reaches no route."""
    if scope.get("method") != "OPTIONS":
        return False
    headers = Headers(scope=scope)
    return "Origin" in headers and "Access-Control-Request-Method" in headers


def salt_with_tenant(client: Any, request: Any) -> None:
    """The prefix cache and the KV pool both key by the salt. A caller's own salt stands."""
    request.cache_salt = request.cache_salt or CURRENT_TENANT.get()
    request.mm_features = salted_images(request)
