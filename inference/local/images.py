"""Computes the embeddings of the images that running sequences lack, in slices of time between the engine's steps.

A thread of its user's decodes and resizes an image. The tower then runs in a greenlet on the engine's own thread, so it
has all of the cores or the GPU while it runs, and takes nothing from a step while it is paused.
"""

import logging
import time
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import torch
from greenlet import getcurrent, greenlet
from numpy import ndarray
from torch import Tensor

from inference.interface.errors import SequenceError
from inference.interface.fairness import SPARE, Owner, by_rank
from inference.interface.images import PromptImage
from inference.layers.tower import PAUSE, Tower
from inference.models.vision import Vision
from inference.scheduler.budget import SPARE_DIVISOR, STEP_SECONDS
from inference.scheduler.scheduler import Scheduler
from inference.scheduler.sequence import Sequence
from inference.text import image_files

GPU_SLICE_SECONDS = 0.02
GPU_THREADS = 4  # for each user. One would decode too slowly for a GPU's tower
MOST_USERS = 4  # whose images are in progress at once, since each holds pixels and activations
KEPT_BYTES = 2**27  # of embeddings, for an image that comes again after another text, and for preempted sequences

# The cache's scope, since a quick reply would reveal another sender's image. Then the digest, detail and tokens.
Key = tuple[str, str, bool, int]

log = logging.getLogger(__name__)


@dataclass(eq=False)
class _Job:
    image: PromptImage
    inputs: Any  # a future of the tower's inputs
    priority: int
    sequences: dict[Sequence, None] = field(default_factory=dict)  # that have needed it
    run: greenlet | None = None


@dataclass(eq=False)
class _User:
    threads: ThreadPoolExecutor
    jobs: dict[Key, _Job] = field(default_factory=dict)  # The tower works on the first.
    served_at: float = 0

    @property
    def first(self) -> _Job:
        return next(iter(self.jobs.values()))


class ImageEncoder:
    def __init__(self, vision: Vision, tower: Tower) -> None:
        self.vision, self.tower, self._on_gpu = vision, tower, tower.device.type == "cuda"
        self._threads = GPU_THREADS if self._on_gpu else 1
        self._users: dict[Owner, _User] = {}
        self._kept: OrderedDict[Key, ndarray] = OrderedDict()  # the least recently used first
        self._deadline = self._overrun = 0.0
        self._queued: Any = None  # a CUDA event, after the piece that the GPU may still be computing

    def work(self, scheduler: Scheduler, step_seconds: float | None) -> bool:
        """Runs a slice. `step_seconds` is how long the last step took, or None if it had nothing to compute.

        Returns whether the tower has run.
        """
        if self._users or scheduler.with_images:
            self._review(scheduler)
        if not (user := self._next_user()):
            return False
        allowed = self._slice(scheduler, user.first.priority, step_seconds)
        self._deadline = time.perf_counter() + allowed - (self._overrun if step_seconds else 0)
        while user and time.perf_counter() < self._deadline:
            self._advance(user, scheduler)
            user = self._next_user()
        self._overrun = max(0, time.perf_counter() - self._deadline)
        return True

    def drop_unwanted(self, scheduler: Scheduler) -> None:
        """A preempted sequence still wants its image. Otherwise one that is preempted often might never get it."""
        for owner, user in list(self._users.items()):
            for key, job in list(user.jobs.items()):
                if not any(sequence.key in scheduler.requests for sequence in job.sequences):
                    _cancel(user.jobs.pop(key))
            if not user.jobs and not any(sequence.owner == owner for sequence in scheduler.with_images):
                del self._users[owner]

    def forget(self) -> None:
        """Drops all that has been computed, as after the tower's weights have changed."""
        for user in self._users.values():
            while user.jobs:
                _cancel(user.jobs.popitem()[1])
        self._kept.clear()

    def prepare(self, image: PromptImage) -> list[dict[str, Tensor]]:
        try:
            decoded = image_files.decode(image.data)
        except MemoryError:
            raise
        except Exception as error:  # Pillow raises errors of many kinds for damaged files.
            raise SequenceError("invalid_value", f"An image is damaged, and cannot be decoded: {error}") from None
        return self.vision.tower_inputs(decoded, image.is_low_detail, splits_tiles=not self._on_gpu)

    def _slice(self, scheduler: Scheduler, priority: int, step_seconds: float | None) -> float:
        """Beside other users the tower gets as long as a step takes, so their streams keep about half their speed."""
        usual = GPU_SLICE_SECONDS if self._on_gpu else STEP_SECONDS
        if step_seconds is None:
            return usual
        if priority == SPARE and scheduler.running and scheduler.running[0].priority != SPARE:
            return step_seconds / SPARE_DIVISOR
        return step_seconds if scheduler.is_shared else max(usual, step_seconds)

    def _review(self, scheduler: Scheduler) -> None:
        """Hands out the embeddings that are there, and starts jobs for those that are needed next."""
        self.drop_unwanted(scheduler)
        is_crowded = False
        wanted = [each for sequence in sorted(scheduler.with_images, key=by_rank) for each in self._lacking(sequence)]
        in_progress = {key: job for user in self._users.values() for key, job in user.jobs.items()}
        # Users with no job go first. While one of them finds no room, the others start nothing new, and so make some.
        for sequence, key, image in sorted(wanted, key=lambda each: self._has_jobs(each[0].owner)):
            if key not in in_progress:
                if not self._has_jobs(sequence.owner):
                    ahead = sum(user.first.priority <= sequence.priority for user in self._users.values() if user.jobs)
                    if ahead >= MOST_USERS:
                        is_crowded |= sequence.priority != SPARE
                        continue
                elif is_crowded or len(self._users[sequence.owner].jobs) > self._threads:
                    continue
                in_progress[key] = self._start(sequence, key, image)
            in_progress[key].sequences[sequence] = None
            in_progress[key].priority = min(in_progress[key].priority, sequence.priority)
        size = sum(each.nbytes for each in self._kept.values())
        while size > KEPT_BYTES and len(self._kept) > 1:
            size -= self._kept.popitem(last=False)[1].nbytes

    def _has_jobs(self, owner: Owner) -> bool:
        return owner in self._users and bool(self._users[owner].jobs)

    def _lacking(self, sequence: Sequence) -> list[tuple[Sequence, Key, PromptImage]]:
        """Gives the sequence the embeddings that are kept, and returns the first few that it still lacks."""
        media, lacking = sequence.media, []
        assert media
        for at in () if sequence.error else media.missing(sequence.computed):
            image = media.images[at]
            if (key := (sequence.cache_scope, image.digest, image.is_low_detail, image.tokens)) in self._kept:
                media.embeddings[at] = self._kept[key]
                self._kept.move_to_end(key)
            else:
                lacking.append((sequence, key, image))
        return lacking[: self._threads + 1]

    def _start(self, sequence: Sequence, key: Key, image: PromptImage) -> _Job:
        if sequence.owner not in self._users:
            self._users[sequence.owner] = _User(ThreadPoolExecutor(self._threads, "images"))
        user = self._users[sequence.owner]
        user.jobs[key] = _Job(image, user.threads.submit(self.prepare, image), sequence.priority)
        return user.jobs[key]

    def _next_user(self) -> _User | None:
        ready = [user for user in self._users.values() if user.jobs and user.first.inputs.done()]
        return min(ready, key=lambda user: (user.first.priority, user.served_at), default=None)

    def _advance(self, user: _User, scheduler: Scheduler) -> None:
        """Runs the user's first job until it ends or the slice does. A failure is that of its requests alone."""
        key, job = next(iter(user.jobs.items()))
        user.served_at, job.run = time.perf_counter(), job.run or greenlet(self._embed)
        try:
            embeddings = job.run.switch(job)
        except Exception as error:
            for sequence in user.jobs.pop(key).sequences:
                scheduler.fail(sequence, _as_failure(error))
            return
        if job.run.dead:
            del user.jobs[key]
            self._kept[key] = embeddings
            self._review(scheduler)

    def _embed(self, job: _Job) -> ndarray:
        PAUSE.set(self._pause)  # Each greenlet has its own context.
        embeddings = self.tower.embed(job.inputs.result())
        if len(embeddings) != job.image.tokens:
            counts = f"gave {len(embeddings)} tokens for an image that was admitted with {job.image.tokens}"
            raise SequenceError("engine_error", f"The model's processor {counts}. Send the request again.")
        if not embeddings.isfinite().all():
            raise SequenceError("engine_error", "The vision tower overflowed on an image. Serve it in another --dtype.")
        return embeddings.numpy()

    def _pause(self) -> None:
        if self._on_gpu:  # The host stays one piece ahead, or the clock would say nothing of the GPU's time.
            earlier, self._queued = self._queued, torch.cuda.Event()
            self._queued.record()
            if earlier:
                earlier.synchronize()
        if time.perf_counter() >= self._deadline and (engine := getcurrent().parent):
            engine.switch()


def _cancel(job: _Job) -> None:
    job.inputs.cancel()
    if job.run:
        job.run.throw()


def _as_failure(error: Exception) -> SequenceError:
    if isinstance(error, SequenceError):
        return error
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return SequenceError("engine_error", "Memory ran out for an image. Send a smaller one, or use `detail: low`.")
    log.error("The vision tower failed on an image", exc_info=error)
    return SequenceError("engine_error", f"The vision tower failed on an image, with {type(error).__name__}.")
