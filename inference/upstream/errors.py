"""The ways in which a call to an upstream fails. Their texts are for callers, so they name no address and no key.

An upstream's own words can quote a prompt, so they come only after a colon, where the record can withhold them.
"""

from inference.interface.errors import SequenceError


class UpstreamError(SequenceError):
    """`cause` continues "The upstream …". Unless a subclass says otherwise, another call would fail too."""

    may_be_billed = True
    retry_after: float | None = None  # in seconds, if its reply asked for a wait
    words = ""  # all that the upstream said, with its names for the error and the field. It is never shown
    evidence = ""  # the words by which its fault is known, if the status alone would blame the body
    fault: str | None = None  # what is wrong for every request, in Reins's words. It too continues "The upstream …"

    def __init__(self, cause: str, status: int | None = None, code: str = "upstream_error") -> None:
        self.cause, self.status = cause.rstrip("."), status
        super().__init__(code, f"The upstream {self.cause}.")

    def explained(self, consequence: str) -> str:
        """Its message, with what follows from it ahead of the upstream's own words."""
        own, colon, quoted = self.cause.partition(": ")
        return f"The upstream {own}, {consequence}{colon}{quoted}."


class RefusedError(UpstreamError):
    """The upstream will not take this body."""

    may_be_billed = False


class DeclinedError(UpstreamError):
    """The upstream will not answer, and waiting would not help. Another upstream may answer."""

    may_be_billed = False


class UpstreamLostError(UpstreamError):
    """A call broke off, and may succeed later."""


class UpstreamDownError(UpstreamLostError):
    """The upstream serves nobody, and the request cannot have been the cause."""

    may_be_billed = False


class OverloadedError(UpstreamError):
    """The upstream asks for the call to be made again later."""

    may_be_billed = False


def unreadable(what: str) -> UpstreamError:
    return UpstreamError(f"sent a reply that cannot be read ({what})")


def cut_prompt(counted: int, sent: str) -> UpstreamError:
    cause = f"cut the prompt to fit its context. It counted {counted:,} tokens, and was sent {sent}"
    return UpstreamError(cause, code="context_length_exceeded")
