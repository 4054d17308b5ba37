"""Which of a card's FEATURES a request's settings need, and what to tell a caller whose model lacks one."""

from inference.interface.params import SamplingParams

# For each feature: the field that asks for it, and why an upstream that lacks the feature cannot honour that.
REFUSALS = {
    **{name: (name, "has no such setting") for name in ("min_tokens", "stop_token_ids", "return_token_ids")},
    **{name: (name, "has no such setting") for name in ("allowed_token_ids", "return_tokens_as_token_ids")},
    "prompt_logprobs": ("echo", "gives no logprobs for a prompt"),
    "ranked_prompt_logprobs": ("prompt_logprobs", "cannot stream them. Use `echo` with `logprobs`"),
    "special_tokens": ("skip_special_tokens", "gives no token ids"),
    "constraints": ("structured_outputs", "can be held only to JSON"),
    "presence_penalty": ("presence_penalty", "would also apply it to the prompt's words. Use `frequency_penalty`"),
    "frequency_with_repetition_penalty": (
        "frequency_penalty",
        "cannot combine it with a `repetition_penalty`. Set that to 1",
    ),
    "repetition_penalty_above_2": ("repetition_penalty", "takes no value above 2"),
}


def features_used(params: SamplingParams) -> list[str]:
    used = {
        "min_tokens": params.min_tokens,
        "stop_token_ids": params.stop_token_ids,
        "return_token_ids": params.return_token_ids,
        "prompt_logprobs": params.echoes and params.top_logprobs is not None,
        "thinking_before_schema": params.thinking and params.is_constrained,
        "ranked_prompt_logprobs": params.prompt_logprobs is not None,
        "special_tokens": not params.skip_special_tokens,
        "allowed_token_ids": params.allowed_token_ids,
        "return_tokens_as_token_ids": params.return_tokens_as_token_ids and params.top_logprobs is not None,
        "constraints": params.constraint,
        "presence_penalty": params.presence_penalty,
        "frequency_with_repetition_penalty": params.frequency_penalty and params.repetition_penalty != 1,
        "repetition_penalty_above_2": params.repetition_penalty > 2,
    }
    return [name for name, is_used in used.items() if is_used]
