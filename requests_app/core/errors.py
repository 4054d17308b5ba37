"""The errors that callers see, in OpenAI's shape, and the logging of outages.

The command line imports this module before Django's settings are loaded, so it must import nothing that reads them.
"""

import logging
from collections.abc import Iterator
from typing import Any

from django.core.exceptions import SuspiciousOperation
from django.db import InternalError, OperationalError

from requests_app.core.masking import mask_secrets

MESSAGE_LENGTH = 2000  # A message is stored with its request, and may quote what a caller sent.
QUOTED_LENGTH = 120

log = logging.getLogger(__name__)

# code: (HTTP status, type)
CODES = {
    "invalid_json": (400, "invalid_request_error"),
    "invalid_value": (400, "invalid_request_error"),
    "missing_field": (400, "invalid_request_error"),
    "unknown_field": (400, "invalid_request_error"),
    "unsupported_feature": (400, "invalid_request_error"),
    "context_length_exceeded": (400, "invalid_request_error"),
    "already_attached": (400, "invalid_request_error"),
    "invalid_api_key": (401, "authentication_error"),
    "permission_denied": (403, "permission_error"),
    "model_not_priced": (403, "permission_error"),
    "not_found": (404, "invalid_request_error"),
    "model_not_found": (404, "invalid_request_error"),
    "method_not_allowed": (405, "invalid_request_error"),
    "conflict": (409, "invalid_request_error"),
    "request_aborted": (410, "invalid_request_error"),
    "texts_blanked": (410, "invalid_request_error"),
    "body_too_large": (413, "invalid_request_error"),
    "idempotency_key_reused": (422, "invalid_request_error"),
    "schema_mismatch": (422, "invalid_request_error"),
    "queue_full": (429, "rate_limit_error"),
    "too_many_requests": (429, "rate_limit_error"),
    "rate_limit_exceeded": (429, "rate_limit_error"),
    "insufficient_quota": (429, "insufficient_quota"),
    "engine_error": (500, "server_error"),
    "internal_error": (500, "server_error"),
    "upstream_error": (502, "server_error"),
    "model_unavailable": (503, "server_error"),
    "database_unavailable": (503, "server_error"),
    "paused": (503, "server_error"),
    "shutting_down": (503, "server_error"),
}


class ApiError(Exception):
    def __init__(
        self, code: str, message: str, param: str | None = None, *, retry_after: int = 5, is_final: bool = False
    ) -> None:
        """`is_final` tells the client not to retry, although the HTTP status is one that it would usually retry."""
        message = _shortened(message, MESSAGE_LENGTH)
        super().__init__(message)
        self.retry_after = retry_after
        self.is_final = is_final
        self.status, self.type = CODES[code]
        self.code = code
        self.message = message
        self.param = param and _shortened(param, MESSAGE_LENGTH)
        self.request_id: str | None = None  # the rejected request that records this error, if there is one

    def to_json(self) -> dict[str, Any]:
        return {"message": self.message, "type": self.type, "param": self.param, "code": self.code}

    def detached(self) -> "ApiError":
        """Drops the traceback. Its frames hold the call's body, in a cycle that only a rare full collection frees."""
        self.__traceback__ = self.__context__ = self.__cause__ = None
        return self

    def within(self, item: int) -> "ApiError":
        """Returns a copy whose message and `param` name one item of a call that sent a list of bodies."""
        param = f"[{item}].{self.param}" if self.param else f"[{item}]"
        return ApiError(self.code, f"Item {item}: {self.message}", param)


def as_api_error(error: Exception) -> ApiError:
    """Turns any exception into the error that the caller sees, and logs it if it is the server's fault."""
    if isinstance(error, ApiError):
        return error.detached()
    if isinstance(error, SuspiciousOperation):
        return malformed(error)
    if isinstance(error, OperationalError | InternalError):
        log.warning("Refused a call, as the database cannot be used: %s", first_line(error))
        # Hide the driver's own messages (those with no SQLSTATE), because they name hosts and accounts.
        cause = "it cannot be reached" if getattr(error.__cause__, "sqlstate", "") is None else first_line(error)
        return ApiError("database_unavailable", f"The database cannot be used just now: {cause}.")
    log.error("A call failed", exc_info=error)
    return internal_error()


def malformed(error: Exception) -> ApiError:
    return ApiError("invalid_value", f"The request is malformed: {mask_secrets(str(error)[:400])[:200]}")


def internal_error() -> ApiError:
    return ApiError("internal_error", "The server failed. Its log has the cause.")


def invalid(param: str, rule: str) -> ApiError:
    return ApiError("invalid_value", f"`{param}` {rule}.", param)


def too_long(param: str, text: str, longest: int) -> ApiError:
    return invalid(param, f"may have at most {longest} characters, and has {len(text)}")


def no_such_request(name: str, param: str | None = None) -> ApiError:
    return ApiError("not_found", f"There is no request {quoted(name)}.", param)


def texts_blanked(public_id: str) -> ApiError:
    return ApiError("texts_blanked", f"The texts of {public_id} are no longer kept. Its record has the counts.")


def quoted(value: object) -> str:
    """Quotes a value that a caller sent, escaped and shortened so that it can go in an error message."""
    shown = ""
    for part in _repr_in_parts(value):
        if len(shown := shown + part) > 2 * QUOTED_LENGTH:  # A secret that starts in the part shown is here whole.
            break
    return _shortened(mask_secrets(shown), QUOTED_LENGTH)


def _repr_in_parts(value: object) -> Iterator[str]:
    """`repr` would hold the GIL until it had written all of a huge value."""
    if isinstance(value, list | dict) and value:
        opener, closer = "{}" if isinstance(value, dict) else "[]"
        for index, item in enumerate(value):
            yield ", " if index else opener
            yield from _repr_in_parts(item)
            if isinstance(value, dict):
                yield ": "
                yield from _repr_in_parts(value[item])
        yield closer
    else:
        yield repr(value[: 2 * QUOTED_LENGTH] if type(value) is str else value)


def _shortened(text: str, length: int) -> str:
    return text if len(text) <= length else f"{text[:length]}…"


class Outage:
    """Logs one line when a service fails and one when it is back, however often it is tried in between."""

    def __init__(self, service: str) -> None:
        self._service = service
        self.is_on = False

    def begin(self, error: BaseException) -> None:
        if not self.is_on:
            self.is_on = True
            log.warning("%s cannot be used; trying again: %s", self._service, first_line(error))

    def end(self) -> None:
        if self.is_on:
            self.is_on = False
            log.info("%s is back", self._service)


def first_line(error: BaseException) -> str:
    """Only the first line of an error may be logged or shown, because PostgreSQL's later lines can quote a row."""
    return str(error).partition("\n")[0] or type(error).__name__
