import secrets
from dataclasses import dataclass
from typing import Any

from requests_app.access import Caller
from requests_app.models import Request


@dataclass(frozen=True)
class Door:
    """How a call arrived: all that admission knows besides its body."""

    caller: Caller
    transport: str = Request.Transport.HTTP
    endpoint: str | None = None  # None: the body decides
    background: bool = False
    label: str | None = None
    idempotency_key: str | None = None

    def endpoint_for(self, body: dict[str, Any]) -> str:
        completes = body.get("prompt") is not None and body.get("messages") is None
        return self.endpoint or (Request.Endpoint.COMPLETIONS if completes else Request.Endpoint.CHAT)

    def transport_for(self, body: dict[str, Any]) -> str:
        streams = self.transport == Request.Transport.HTTP and not self.background and body.get("stream") is True
        return Request.Transport.SSE if streams else self.transport

    def end_user(self, named: str | None) -> str | None:
        """A browser token cannot speak for anyone else."""
        return self.caller.token.end_user if self.caller.token else named or None

    def new_id(self, body: dict[str, Any]) -> str:
        prefix = "chatcmpl" if self.endpoint_for(body) == Request.Endpoint.CHAT else "cmpl"
        return f"{prefix}-{secrets.token_hex(12)}"
