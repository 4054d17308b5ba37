"""The ways in which a call to an upstream fails. Their texts are for callers, so they name no address and no key.

An upstream's own words can quote a prompt, so they come only after a colon, where the record can withhold them.
"""

from inference.interface.errors import SequenceError

OVERLOADED = (429, 503, 529)


class UpstreamError(SequenceError):
    """`cause` continues "The upstream …". Unless a subclass says otherwise, another call would fail too."""

    retry_after: float | None = None  # in seconds, if its reply asked for a wait
    own_code: str | None = None  # the upstream's name for the error

    def __init__(self, cause: str, status: int | None = None) -> None:
        self.cause, self.status = cause.rstrip("."), status
        super().__init__("upstream_error", f"The upstream {self.cause}.")


class UpstreamLostError(UpstreamError):
    """A call broke off, and may succeed later."""


class UpstreamDownError(UpstreamLostError):
    """The upstream serves nobody, and the request cannot have been the cause."""


class OverloadedError(UpstreamError):
    """The upstream asks for the call to be made again later."""


def for_status(status: int | None, cause: str) -> UpstreamError:
    if status in OVERLOADED:
        return OverloadedError(cause, status)
    is_refusal = status is not None and status < 500 and status != 408
    return (UpstreamError if is_refusal else UpstreamLostError)(cause, status)


def unreadable(what: str) -> UpstreamError:
    return UpstreamError(f"sent a reply that cannot be read ({what})")
