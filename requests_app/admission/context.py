import secrets
from dataclasses import dataclass, replace
from typing import Any

from requests_app.auth.callers import Caller
from requests_app.models import Request

ID_PREFIXES = {"chat": "chatcmpl-", "completions": "cmpl-", "responses": "resp_"}


@dataclass(frozen=True)
class RequestContext:
    """How a call arrived: all that admission knows besides its body."""

    caller: Caller
    transport: str = Request.Transport.HTTP
    endpoint: str | None = None  # None: the body decides
    background: bool = False
    label: str | None = None
    idempotency_key: str | None = None

    def given(self, body: Any) -> "RequestContext":
        """A response's body says whether it runs in the background."""
        asks = self.endpoint == Request.Endpoint.RESPONSES and isinstance(body, dict) and body.get("background") is True
        return replace(self, background=True) if asks else self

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
        return ID_PREFIXES[self.endpoint_for(body)] + secrets.token_hex(12)
