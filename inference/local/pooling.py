"""The EngineBackend that embeds or reranks. Each step takes texts from many requests, and users share its tokens."""

import logging
import time
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from tokenizers import Tokenizer
from torch import Tensor

from inference.interface.backend import EngineRequest
from inference.interface.card import ModelCard
from inference.interface.fairness import Capacity, Owner, WaitingQueue
from inference.interface.output import EngineFailure, EngineOutput, StepResult
from inference.models.sentence import Recipe
from inference.runners.encoders import Encoder, Text

STEP_SECONDS = 0.05  # a step aims at this, since an abort or a newcomer waits for it
LEAST_STEP_TOKENS = 256
UNBOUNDED = 2**62
NOT_FINITE = "The model computed numbers that are NaN or infinite. Start the engine with `--dtype float32`."

log = logging.getLogger(__name__)


@dataclass(eq=False)
class Job:
    request: EngineRequest
    owner: Owner
    planned: int  # how many of its texts are done, or in the current step
    rank: tuple[int, int, int] = (0, 0, 0)

    def text(self, index: int) -> Text:
        tokens, params = self.request.prompts[index], self.request.params
        return Text(
            tokens, params.first_segments[index] if params.first_segments else len(tokens), params.unpooled_tokens
        )


class PoolingEngine:
    cache_tokens_used = cache_tokens_total = 0
    fault = None

    def __init__(
        self, encoder: Encoder, recipe: Recipe, tokenizer: Tokenizer, card: ModelCard, requests: int, step_tokens: int
    ) -> None:
        self.tokenizer, self.card = tokenizer, card
        self._encoder, self._recipe = encoder, recipe
        self._most_requests, self._most_tokens = requests, step_tokens
        self._step_tokens = min(step_tokens, LEAST_STEP_TOKENS)
        self._jobs: dict[str, Job] = {}
        self._queue: WaitingQueue[Job] = WaitingQueue()

    def __len__(self) -> int:
        return len(self._jobs)

    def capacity(self) -> Capacity:
        return self._queue.capacity(self._most_requests - len(self), UNBOUNDED, UNBOUNDED, not self._jobs)

    def add(self, request: EngineRequest) -> EngineFailure | None:
        if (longest := max(map(len, request.prompts))) > self.card.max_length:
            message = f"An input has {longest} tokens, and the engine takes at most {self.card.max_length}."
            return EngineFailure(request.key, "final", message, "context_length_exceeded")
        job = self._jobs[request.key] = Job(request, request.owner, len(request.choices[0].pieces))
        self._queue.add(job, request.priority)
        return None

    def abort(self, key: str) -> None:
        if job := self._jobs.pop(key, None):
            self._queue.discard(job)

    def interrupt(self) -> None:
        """A step computes, and does not wait."""

    def check_health(self) -> bool:
        return True  # if the device breaks, `step` raises

    def step(self) -> StepResult:
        plan, result, started = self._plan(), StepResult([], []), time.perf_counter()
        try:
            self._run(plan, result)
        except Exception:
            log.exception("A step failed, so each of its requests runs alone")
            self._run_each(plan, result)
        else:
            tokens = sum(len(job.request.prompts[index]) for job, indexes in plan.items() for index in indexes)
            if 2 * tokens > self._step_tokens:
                fitting = int(tokens * STEP_SECONDS / (time.perf_counter() - started))
                self._step_tokens = min(self._most_tokens, max(LEAST_STEP_TOKENS, (self._step_tokens + fitting) // 2))
        for key in [each.key for each in result.outputs if each.finish_reason] + [each.key for each in result.failures]:
            self.abort(key)
        return result

    def _plan(self) -> dict[Job, range]:
        """Each text goes to the user who has been served the fewest tokens. A newcomer starts level with that user."""
        plan: dict[Job, range] = {}
        room = self._step_tokens
        while firsts := self._queue.firsts():
            job = firsts[0]
            if (length := len(job.request.prompts[job.planned])) > room and plan:
                break
            room -= length
            self._queue.charge(job, length)
            plan[job] = range(plan[job].start if job in plan else job.planned, job.planned + 1)
            job.planned += 1
            if job.planned == len(job.request.prompts):
                self._queue.discard(job)
        return plan

    @torch.inference_mode()
    def _run(self, plan: dict[Job, range], result: StepResult) -> None:
        texts = [job.text(index) for job, indexes in plan.items() for index in indexes]
        vectors = self._recipe.finish(self._encoder.run(texts)).split([len(indexes) for indexes in plan.values()])
        for (job, indexes), own in zip(plan.items(), vectors, strict=True):
            if own.isfinite().all():
                result.outputs.append(self._output(job, indexes, own))
            else:
                result.failures.append(EngineFailure(job.request.key, "final", NOT_FINITE, "engine_error"))

    def _run_each(self, plan: dict[Job, range], result: StepResult) -> None:
        self._step_tokens = max(LEAST_STEP_TOKENS, self._step_tokens // 2)  # in case memory ran out
        for job, indexes in plan.items():
            try:
                self._run({job: indexes}, result)
            except Exception as error:
                self.warm_up()  # if this fails too, the device is broken, and the error ends the process
                message = f"A step of the model failed on this request, with {type(error).__name__}: {error}"
                result.failures.append(EngineFailure(job.request.key, "final", message, "engine_error"))

    @torch.inference_mode()
    def warm_up(self) -> None:
        self._recipe.finish(self._encoder.run([Text([0], 1)]))

    def _output(self, job: Job, indexes: range, vectors: Tensor) -> EngineOutput:
        if dimensions := job.request.params.dimensions:
            vectors = F.normalize(vectors[:, :dimensions]) if self._recipe.is_normalized else vectors[:, :dimensions]
        count, reason = len(indexes), "stop" if indexes.stop == len(job.request.prompts) else None
        data = [row.tobytes() for row in vectors.numpy().astype("<f4")]
        return EngineOutput(
            job.request.key, 0, indexes.start, [""] * count, [""] * count, [None] * count, 0, reason, vectors=data
        )
