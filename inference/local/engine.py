"""The engine that generates. Each step plans, runs the model, samples, and records the tokens.

On a GPU, sampled tokens stay on the device, and the next batch refers to them by row. So the next step is queued before
the host has seen them. A schema, drafts or a prompt's logprobs stop that, but penalties, biases and logprobs do not.
"""

import logging
import time
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer
from torch import Tensor

from inference.interface.backend import EngineRequest
from inference.interface.card import ModelCard
from inference.interface.errors import ModelError
from inference.interface.output import EngineFailure, StepResult
from inference.interface.params import SamplingParams
from inference.local.images import ImageEncoder
from inference.local.sampling import ON_CPU, PLAIN, SampledStep, Sampler, SamplingKernels
from inference.local.verification import verify_drafts
from inference.runners.runner import ModelRunner
from inference.scheduler import speculation
from inference.scheduler.backend import ScheduledBackend
from inference.scheduler.budget import StepSizer
from inference.scheduler.plan import Plan, Span
from inference.scheduler.scheduler import Scheduler
from inference.scheduler.sequence import Adapter
from inference.weights.adapter import read_adapter

WARM_UP = SamplingParams(
    max_tokens=2,
    top_p=0.5,
    repetition_penalty=1.1,
    logit_bias={0: 1.0},
    ignore_eos=True,
    top_logprobs=1,
    logprobs_mode="processed",
)

log = logging.getLogger(__name__)


class StepError(Exception):
    """Running the model or sampling from it failed."""

    def __init__(self, cause: BaseException, plan: Plan, suspects: list[str], has_started: bool) -> None:
        super().__init__(f"{type(cause).__name__}: {cause}")
        self.plan, self.suspects = plan, suspects  # the keys of the requests that were being computed
        self.has_started = has_started  # the device failed later, so running the plan again would show nothing


class Engine(ScheduledBackend):
    """The EngineBackend that runs a model in this process."""

    def __init__(
        self,
        model: ModelRunner,
        scheduler: Scheduler,
        tokenizer: Tokenizer,
        card: ModelCard,
        speculates: bool = True,
        images: ImageEncoder | None = None,
    ) -> None:
        super().__init__(scheduler, tokenizer, card)
        self.model, self.images = model, images
        self._step_seconds: float | None = None  # of the last step, unless it had nothing to compute
        self.overlap = model.device.type == "cuda"  # plan a step while the last one runs. A CPU has no core for that
        self.speculates = speculates and not scheduler.cache.states  # a state cannot forget a rejected draft
        self._draft_limit = speculation.ON_A_GPU if self.overlap else speculation.ON_A_CPU
        self._sizer = StepSizer(on_cpu=not self.overlap)
        # A runner whose Triton kernels work brings its own for sampling.
        own = getattr(model, "sampling_kernels", PLAIN)
        self._sampler = Sampler(SamplingKernels(*own) if self.overlap else ON_CPU)
        self._pending: SampledStep | None = None

    def abort(self, key: str) -> None:
        super().abort(key)
        if self.images:
            self.images.drop_unwanted(self.scheduler)
        self._sampler.keep_only(self.scheduler.running)

    def read_adapter(self, folder: Path) -> Any:
        return self.model.adapters.pack(read_adapter(folder, self.model.adapters.shapes, self.model.dtype))

    def _place_adapter(self, read: Any) -> Adapter:
        try:
            return self.model.adapters.add(read)
        except torch.OutOfMemoryError:
            raise ModelError("the GPU has no memory left for it. Unload another, or lower --kv-cache-tokens") from None

    def clear_cache(self) -> None:
        super().clear_cache()
        self._sampler.forget()
        if self.images:
            self.images.forget()

    def _finish_step(self) -> StepResult:
        return self._run_step(starts_another=False) if self._pending else StepResult([], [])

    def _run_step(self, starts_another: bool = True) -> StepResult:
        try:
            return self._step(starts_another)
        except StepError as error:
            log.exception("A step failed while running %s", " ".join(error.suspects))
            return self._recover(error)

    def warm_up(self) -> None:
        """Runs a prompt and one more token while nothing else runs, which compiles kernels and shows that they work."""
        serving = self.scheduler
        self.scheduler = Scheduler(serving.cache, max_sequences=1, step_tokens=serving.step_tokens)
        try:
            self.add(EngineRequest("warm-up", [[0] * min(4, self.card.max_length - 1)], WARM_UP))
            while len(self.scheduler):
                self._step()
        finally:
            self.abort("warm-up")
            self.scheduler = serving

    @torch.inference_mode()
    def _step(self, starts_another: bool = True) -> StepResult:
        """With `overlap`, it starts one step, and returns the tokens of the one before while that runs."""
        has_encoded = starts_another and self.images and self.images.work(self.scheduler, self._step_seconds)
        due, started_at = [self._pending] if self._pending else [], time.perf_counter()
        limit = self._sizer.limit(self.scheduler.step_tokens)
        plan = self.scheduler.plan(limit) if starts_another else Plan()
        if self.speculates:
            plan = self.scheduler.with_drafts(plan, self._draft_limit, limit.tokens)
        drafting = [span for span in plan.spans if span.draft]
        if not (plan or due or has_encoded):
            self._wait_for_grammars()
        started = None
        try:
            started = self._launch(plan, due[0].tokens if due else None) if plan else None
            if started and (not self.overlap or drafting or started.has_grammars):
                due.append(started)
            sampled = [(step.sequences, *step.wait()) for step in due]
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:  # a panic in a Rust library is not an Exception
            keys = [span.sequence.key for span in plan] + [each.key for step in due for each in step.sequences]
            raise StepError(error, plan, list(dict.fromkeys(keys)), started is not None) from error
        self._pending = None if started in due else started
        result = StepResult([], []) if due else self.scheduler.read([])  # planning may have failed a request
        for step in sampled:
            result.extend(self.scheduler.accept(*step))
        if started and drafting:
            verify_drafts(drafting, started.logits, self.scheduler, self._sampler, result)
        self._sampler.keep_only(self.scheduler.running)
        self._step_seconds = time.perf_counter() - started_at if started else None
        return result

    def _launch(self, plan: Plan, pending_tokens: Tensor | None) -> SampledStep | None:
        tokens, started_at = plan.tokens, time.perf_counter()
        try:
            started = self._sampler.sample(self.model.run(plan, pending_tokens), plan, pending_tokens)
        except (torch.OutOfMemoryError, MemoryError):
            if not self._sizer.back_off(tokens):
                raise
            log.warning("Memory ran out in a step, so its %d sequences start again in smaller ones", len(plan))
            self.scheduler.undo(plan)
            self._sampler.forget()
            return None
        self.scheduler.record(plan)
        self._sizer.record(tokens - len(plan), plan.work, time.perf_counter() - started_at)
        return started

    def _recover(self, error: StepError) -> StepResult:
        """Fails the requests that also fail alone, and the others go on. If none does, all of the step are suspects."""
        pending, self._pending = self._pending, None
        culprits = [] if error.has_started else self._culprits(list(error.plan), pending.tokens if pending else None)
        self._sampler.forget()
        self.scheduler.undo(error.plan)
        for sequence in [*(pending.sequences if pending else ()), *(span.sequence for span in error.plan)]:
            if sequence.is_ready:  # its token is sampled again, with the same result
                sequence.pending, sequence.error = 0, None
        if culprits:
            message = f"A step of the model failed on this request, with {error}"
            failures = [EngineFailure(key, "final", message, "engine_error") for key in culprits]
        else:
            failures = [EngineFailure(key, "suspect", f"failed in a step, with {error}") for key in error.suspects]
            self.scheduler.cache.reset_prefix_cache()  # on a GPU, the step before may be the one that broke off
        for failure in failures:
            self.scheduler.give_up(failure.key)
        self.warm_up()  # if this fails too, the device is broken, and the error ends the process
        return StepResult(self.scheduler.outputs.take_released(), failures)

    @torch.inference_mode()
    def _culprits(self, plan: list[Span], pending_tokens: Tensor | None) -> list[str]:
        """Runs the plan again, and then halves of it, down to single requests. None of the results is used."""
        if not plan:
            return []
        try:
            self._sampler.forget()
            self._sampler.sample(self.model.run(Plan(plan), pending_tokens), Plan(plan), pending_tokens).wait()
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException:
            keys = list(dict.fromkeys(span.sequence.key for span in plan))
        else:
            return []
        if len(keys) == 1:
            return keys
        halves = keys[: len(keys) // 2], keys[len(keys) // 2 :]
        plans = ([span for span in plan if span.sequence.key in half] for half in halves)
        return [key for part in plans for key in self._culprits(part, pending_tokens)]
