"""Each API key is a tenant, whose cached prefixes no other key may hit.

A server with several keys gives each request its tenant as its `cache_salt`. A server with one key
needs no salt for its own cache, and names its tenant in its configuration for the KV pool.
"""

import hashlib
import hmac
from contextvars import ContextVar
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vllm.config import VllmConfig

SOLE_TENANT = "hpu_attn_tenant"  # in `additional_config`
# With several keys, whose call this is. Every task that the call starts inherits it, on any route.
CURRENT_TENANT: ContextVar[str | None] = ContextVar("tenant", default=None)


def tenant_of(api_key: str) -> str:
    """A name that is the same on every server, and from which the key cannot be read."""
    return hmac.new(api_key.encode(), b"hpu_attn tenant", hashlib.sha256).hexdigest()


def sole_tenant(config: "VllmConfig") -> str | None:
    """The tenant of a server that has exactly one API key, or else None."""
    return config.additional_config.get(SOLE_TENANT)
