import logging
from typing import cast

from inference.interface.backend import EngineBackend
from inference.interface.errors import PromptTooLongError, SequenceError, StepError
from inference.scheduler.sequence import Sequence
from requests_app.worker.job import Job
from requests_app.worker.mailbox import EngineMailbox, Failure, Load, Results

log = logging.getLogger(__name__)


class ModelLoop:
    """Steps the engine. It never touches the database, so a slow commit does not slow the model."""

    def __init__(self, engine: EngineBackend, mailbox: EngineMailbox) -> None:
        self._engine = engine
        self._mailbox = mailbox
        self._sequences: dict[Job, list[Sequence]] = {}
        self._results = Results()

    def run(self) -> None:
        self.report()
        while not self._mailbox.stopping:
            self.turn(wait=not self._can_step())

    def turn(self, wait: bool = False) -> None:
        orders = self._mailbox.take_orders(wait)
        for job in orders.start:
            self._start(job)
        for job in orders.drop:
            self._drop(job)
        if orders.start or orders.drop:
            self.report()
        if steps := self._can_step():
            self._step()
        self._engine.tend()
        if steps or self._engine.is_able != self._mailbox.load.is_able:
            self.report()

    def _can_step(self) -> bool:
        return len(self._engine) > 0 and not self._mailbox.is_backed_up

    def _start(self, job: Job) -> None:
        claim = job.claim
        self._sequences[job] = []
        try:
            for choice in claim.choices:
                prompt, ordinal = divmod(choice.index, claim.params.n)
                sequence = self._engine.add(
                    (job, choice.index),
                    claim.prompts[prompt],
                    claim.params,
                    choice.generated,
                    choice.surplus,
                    echo=claim.params.echoes[prompt] if claim.params.echoes else "",
                    choice=ordinal,
                    priority=claim.request.priority,
                    owner=claim.request.user_id,
                    cache_scope=job.cache_scope,
                )
                self._sequences[job].append(sequence)
        except PromptTooLongError as error:  # it was admitted for an engine with a longer context
            self._fail(job, SequenceError("context_length_exceeded", str(error)))
        except SequenceError as error:
            self._fail(job, error)

    def _step(self) -> None:
        self._results.steps += 1
        try:
            self._results.outputs += self._engine.step()
        except StepError as error:
            # Nobody can tell whose fault it is, so all go back to the queue, as if the engine had been lost.
            log.exception("A step failed while running %s", " ".join(job.public_id for job in self._sequences))
            for job in list(self._sequences):
                self._fail(job, error)
        for sequence in self._engine.take_failed():
            self._fail(cast(tuple[Job, int], sequence.key)[0], cast(SequenceError, sequence.failure))

    def _fail(self, job: Job, error: Failure) -> None:
        self._drop(job)
        self._results.failures[job] = error

    def _drop(self, job: Job) -> None:
        for sequence in self._sequences.pop(job, ()):
            self._engine.drop(sequence)

    def report(self) -> None:
        engine = self._engine
        self._mailbox.report(self._results, engine.room(), Load(len(engine), engine.cache_tokens_used, engine.is_able))
        self._results = Results()
