"""vLLM's offline interface. Each prompt becomes the body of one request, which the script's host admits."""

import json
import os
import sys
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Self, TypeVar

from tqdm import tqdm

from inference.interface.options import DEFAULT_MODEL
from reins.library import prompts as forms
from reins.library.host import Host, PromptError
from reins.library.params import PoolingParams, SamplingParams
from reins.library.results import EmbeddingRequestOutput, RequestOutput

T = TypeVar("T")
Body = dict[str, Any]
Bar = bool | Callable[..., Any]  # whether to show a progress bar, or what makes one in place of `tqdm`
Sampling = SamplingParams | Sequence[SamplingParams] | None

VLLM_FLAGS = {"max_num_seqs": "max_sequences", "gpu_memory_utilization": "gpu_memory_share"}
LOG_SECONDS = 30  # between two lines of a progress bar that goes to a file


class GenerationError(RuntimeError):
    """Some requests failed. `results` has those of all prompts, and `errors` has the cause of each failure by index."""

    def __init__(self, message: str, results: list[Any] | None = None, errors: dict[int, str] | None = None) -> None:
        super().__init__(message)
        self.results, self.errors = results or [], errors or {}


class LLM:
    """A model with an engine of its own, which lasts until `close`, or until the script ends.

    `engine_flags` are those of `reins engine`, as in `max_model_len=4096`. `settings` are environment variables for
    Reins alone, as in `{"REINS_DATA_DIR": "records"}`.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] = DEFAULT_MODEL,
        *,
        settings: Mapping[str, Any] | None = None,
        trust_remote_code: bool = False,
        **engine_flags: Any,
    ) -> None:
        if engine_flags.pop("tensor_parallel_size", 1) != 1:
            raise ValueError("LLM(): a model runs on one device, so `tensor_parallel_size` can only be 1.")
        flags = {VLLM_FLAGS.get(name, name): value for name, value in engine_flags.items() if value is not None}
        trust = {"REINS_TRUST_REMOTE_CODE": 1} if trust_remote_code else {}
        self._host = Host({"model": model, **flags}, {**trust, **(settings or {})})
        self.model: str = self._host.facts["model"]  # the name that its records have

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: Any) -> None:
        self.close()

    def close(self) -> None:
        """Aborts any calls of other threads, and returns once the model's memory is free."""
        self._host.close()

    def get_default_sampling_params(self) -> SamplingParams:
        """What a call with no parameters uses: the model's own defaults, and vLLM's for the rest."""
        return SamplingParams(**self._host.facts["defaults"])

    def generate(
        self,
        prompts: Any,
        sampling_params: Sampling = None,
        *,
        use_tqdm: Bar = True,
        priority: Sequence[int] | None = None,
        name: str | None = None,
    ) -> list[RequestOutput]:
        """Continues texts or lists of token ids, and returns a result for each, in order.

        A call with the `name` of an earlier one returns what that has completed, and goes on with the rest.
        """
        given = forms.listed(prompts)
        shared = self._sampling(sampling_params, len(given), is_chat=False)
        if priority is not None:
            numbers = _for_each(priority, int, len(given), "priority")
            first = min([0, *numbers])  # Only their order matters here, and negative ones are reserved for operators.
            shared = [each | {"priority": number - first} for each, number in zip(shared, numbers, strict=True)]
        bodies = _bodies(given, partial(forms.prompt_fields, name="prompt"), shared)
        return self._run("completions", bodies, RequestOutput.from_json, use_tqdm, name)

    def chat(
        self,
        messages: Iterable[Any],
        sampling_params: Sampling = None,
        use_tqdm: Bar = True,
        *,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: list[dict[str, Any]] | None = None,
        chat_template_kwargs: dict[str, Any] | None = None,
        name: str | None = None,
    ) -> list[RequestOutput]:
        """Replies to one conversation, or to a list of them. A reply's text has any thinking and tool calls in it."""
        given = forms.conversations(messages)
        options = {
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
            **({"tools": tools} if tools else {}),
            **({"chat_template_kwargs": chat_template_kwargs} if chat_template_kwargs else {}),
        }
        shared = [each | options for each in self._sampling(sampling_params, len(given), is_chat=True)]
        return self._run("chat", _bodies(given, forms.chat_fields, shared), RequestOutput.from_json, use_tqdm, name)

    def embed(
        self,
        prompts: Any,
        *,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: Bar = True,
        pooling_params: PoolingParams | Sequence[PoolingParams] | None = None,
    ) -> list[EmbeddingRequestOutput]:
        given = forms.listed(prompts)
        params = _for_each(pooling_params or PoolingParams(), PoolingParams, len(given), "pooling_params")
        truncation = PoolingParams(truncate_prompt_tokens=truncate_prompt_tokens).as_body()
        shared = [truncation | each.as_body() for each in params]
        bodies = _bodies(given, partial(forms.prompt_fields, name="input"), shared)
        return self._run("embeddings", bodies, EmbeddingRequestOutput.from_json, use_tqdm)

    def _sampling(self, given: Sampling, count: int, is_chat: bool) -> list[Body]:
        params = self.get_default_sampling_params() if given is None else given
        return [each.as_body(is_chat) for each in _for_each(params, SamplingParams, count, "sampling_params")]

    def _run(
        self, endpoint: str, bodies: list[str], read: Callable[[Body], T], bar: Bar, name: str | None = None
    ) -> list[T]:
        if not (name is None or (isinstance(name, str) and name)):
            raise ValueError(f"`name` must be a string that is not empty, not {name!r}.")
        if not bodies:
            return []
        results: list[Any] = [None] * len(bodies)
        errors: dict[int, str] = {}
        left, aborted, tokens = len(bodies), 0, 0
        with self._host.call({"endpoint": endpoint, "name": name}, bodies) as messages, _progress(bar, left) as shown:
            while left:
                message = next(messages)
                for index, result, is_aborted, error in message["ended"]:
                    results[index] = result and read(result)
                    errors |= {index: error} if error else {}
                    aborted += is_aborted
                left, tokens = left - len(message["ended"]), tokens + message["tokens"]
                if tokens and (seconds := shown.format_dict["elapsed"]):
                    shown.set_postfix_str(f"{tokens / seconds:,.0f} tokens/s", refresh=False)
                shown.update(len(message["ended"]))
        if errors:
            summary = f"{len(errors)} of {len(bodies)} requests failed. Item {min(errors)}: {errors[min(errors)]}"
            raise GenerationError(summary, results, errors)
        if aborted:
            summary = f'{aborted} of {len(bodies)} requests were aborted. Their outputs have the finish_reason "abort".'
            warnings.warn(summary, RuntimeWarning, stacklevel=3)
        return results


def _for_each(given: Any, kind: type, count: int, argument: str) -> list[Any]:
    """One value that all prompts share, or a value for each."""
    values = [given] * count if isinstance(given, kind) else forms.as_list(given)
    if not all(isinstance(each, kind) for each in values):
        raise TypeError(f"`{argument}` must be a {kind.__name__}, or a list of them, not {given!r:.80}.")
    if len(values) != count:
        raise ValueError(f"`{argument}` has {len(values)} items, and there are {count} prompts.")
    return values


def _bodies(prompts: list[Any], fields_of: Callable[[Any], Body], shared: list[Body]) -> list[str]:
    bodies = []
    for index, (prompt, others) in enumerate(zip(prompts, shared, strict=True)):
        try:
            bodies.append(json.dumps(fields_of(prompt) | others, default=forms.as_json))
        except (ValueError, TypeError) as error:
            raise PromptError(f"Item {index}: {error}", index) from None
    return bodies


def _progress(bar: Bar, total: int) -> Any:
    if callable(bar):
        return bar(total=total)
    is_watched = sys.stderr.isatty() or "ipykernel" in sys.modules
    interval = 0.1 if is_watched else LOG_SECONDS
    return tqdm(total=total, unit=" prompts", smoothing=0, miniters=0, mininterval=interval, disable=not bar)
