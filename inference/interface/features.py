"""The sampling settings that an upstream cannot honour, as names among a card's `features`.

Each names something that is lacking, so that a card from an engine that does not know the name refuses nothing.
"""

from collections.abc import Collection

from inference.interface.params import SamplingParams

NO_PRESENCE_PENALTY = "no_presence_penalty"
NO_FREQUENCY_WITH_REPETITION_PENALTY = "no_frequency_with_repetition_penalty"
NO_REPETITION_PENALTY_ABOVE_2 = "no_repetition_penalty_above_2"


def unsupported_setting(params: SamplingParams, features: Collection[str]) -> tuple[str, str] | None:
    """The first field that cannot be honoured, and a message for the caller."""
    if params.presence_penalty and NO_PRESENCE_PENALTY in features:
        field, cause = "presence_penalty", "would also apply it to the prompt's words. Use `frequency_penalty`"
    elif (
        params.frequency_penalty and params.repetition_penalty != 1 and NO_FREQUENCY_WITH_REPETITION_PENALTY in features
    ):
        field, cause = "frequency_penalty", "cannot combine it with a `repetition_penalty`. Set that to 1"
    elif params.repetition_penalty > 2 and NO_REPETITION_PENALTY_ABOVE_2 in features:
        field, cause = "repetition_penalty", "takes no value above 2"
    else:
        return None
    return field, f"`{field}` is not supported here, because this model's upstream {cause}."
