class ModelError(Exception):
    """The model cannot be loaded or served as asked. The message is one line, written for the operator."""


class PromptError(Exception):
    """A prompt cannot be turned into tokens that the model accepts. The message is written for the caller."""


class PromptTooLongError(PromptError):
    """The prompt leaves no room for output."""


class StepError(Exception):
    """A step failed. The engine has dropped the sequences that were in it."""


class SequenceError(Exception):
    """One sequence cannot go on, and trying again would not help. `code` and the message are for the caller."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


class UpstreamLostError(SequenceError):
    """A call broke off, and may succeed later. It is blameless if the request cannot have been the cause."""

    def __init__(self, cause: str, is_blameless: bool = False) -> None:
        super().__init__("upstream_error", f"the upstream {cause}")
        self.cause = cause
        self.is_blameless = is_blameless


def cause_of(error: Exception) -> str:
    """In one line, for the operator."""
    is_ours = type(error).__module__.startswith("inference.")
    return " ".join((str(error) if is_ours else f"{type(error).__name__}: {error}").split())[:400]
