class ModelError(Exception):
    """The model cannot be loaded or served as asked. The message is one line, written for the operator."""


class PromptError(Exception):
    """A prompt cannot be turned into tokens that the model accepts. The message is written for the caller."""


class PromptTooLongError(PromptError):
    """The prompt leaves no room for output."""


class StepError(Exception):
    """A step failed. The engine has dropped the sequences that were in it."""
