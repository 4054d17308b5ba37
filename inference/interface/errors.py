from inference.interface.output import EngineFailure


class ModelError(Exception):
    """The model cannot be loaded or served as asked. The message is one line, written for the operator."""


class PromptError(Exception):
    """A prompt cannot be turned into tokens that the model accepts. The message is written for the caller."""


class PromptTooLongError(PromptError):
    """The prompt fills the context, so that no output fits."""


class SequenceError(Exception):
    """A choice cannot go on, and trying again would not help. It leaves the engine as an EngineFailure."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code

    def as_failure(self, key: str) -> EngineFailure:
        return EngineFailure(key, "final", str(self), self.code)


def cause_of(error: Exception) -> str:
    """Describes any error in one line, for the operator."""
    is_ours = type(error).__module__.startswith("inference.")
    return " ".join((str(error) if is_ours else f"{type(error).__name__}: {error}").split())[:400]
