"""Computes grammars' masks away from the model loop, on a thread for each user.

The cost of a mask cannot be known beforehand: a schema whose masks took microseconds can take a second for the next.
llguidance releases the GIL while it compiles and while it computes a mask, so those threads hold up nobody else.
"""

import json
import logging
import threading
import time
from collections import Counter, OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue
from weakref import WeakKeyDictionary, ref

from llguidance import LLMatcher, LLTokenizer

from inference.interface.errors import SequenceError
from inference.text import compiling
from inference.text.call_grammars import Source

log = logging.getLogger(__name__)

COMPILE_SECONDS = 4  # more than admission allows, so that an admitted schema passes on a slower machine too
STACK_BYTES = 4 * compiling.TRIAL_STACK_BYTES
IDLE_SECONDS = 1  # a user's thread ends after this long without work
REPLAY_TOKENS = 8  # Consuming tokens holds the GIL, so a replay lets go of it after this many.

# A matcher cannot report its size. It starts at what its trial took, and grows only as fast as it can build states.
CACHE_BYTES = 512 * 2**20
GROWTH_BYTES_PER_SECOND = 150 * 2**20
STEADY_SECONDS = 0.002  # the CPU time of a token that builds nothing

# The model loop waits for a user's masks, so that cheap ones miss no step, but only this long and this much in all.
PATIENCE_SECONDS = 0.025
PATIENCE_SHARE = 1 / 3


class Cursor:
    """A choice's tokens in a grammar, and the mask that follows them. Its matcher can always be rebuilt from these."""

    def __init__(self, schema: Source, owner: int | None, prefix: str = "") -> None:
        self.schema, self.owner = schema, owner
        self.prefix = prefix  # text that came before the tokens, with no mask
        self.text = ""  # the schema as JSON, once a thread has needed it
        self.tokens: list[int] = []
        self.asked = -1  # the number of tokens after which a mask was last asked for
        self.answer: Answer | None = None

    @property
    def is_answered(self) -> bool:
        answer = self.answer
        return answer is not None and (answer.position == len(self.tokens) or bool(answer.error) or answer.is_off)


@dataclass(frozen=True)
class Answer:
    position: int
    bits: bytes = b""  # one for each token that may follow
    is_complete: bool = False
    error: SequenceError | None = None
    is_off: bool = False  # the prefix does not fit the grammar, so there is no mask


@dataclass(eq=False)
class _Compiled:
    """Copies of a matcher share its lexer, with its lock, its limits and its errors. So users never share one."""

    text: str
    schema: Source  # as its latest request holds it, which saves that request's choices from serializing it
    start: LLMatcher
    size: float
    copies: WeakKeyDictionary[Cursor, tuple[LLMatcher, int]] = field(default_factory=WeakKeyDictionary)


class _Queue:
    """One user's cursors that need a mask. A cursor that is dropped, as by an abort, is skipped."""

    def __init__(self) -> None:
        self.cursors: SimpleQueue[ref[Cursor]] = SimpleQueue()
        self.answered = threading.Condition()
        self._patience, self._counted_at = PATIENCE_SECONDS, time.monotonic()

    def wait_briefly(self, cursor: Cursor) -> None:
        now = time.monotonic()
        self._patience = min(PATIENCE_SECONDS, self._patience + (now - self._counted_at) * PATIENCE_SHARE)
        self._counted_at = now
        if self._patience > PATIENCE_SECONDS / 25:  # a shorter wait would cost more than it is charged
            self.wait(cursor, self._patience)
            self._patience -= time.monotonic() - now

    def wait(self, cursor: Cursor, seconds: float | None) -> None:
        with self.answered:
            self.answered.wait_for(lambda: cursor.is_answered, seconds)


class Matchers:
    """A model's compiled grammars, and the threads that work on them. Only the model loop calls it."""

    def __init__(self, get_tokenizer: Callable[[], LLTokenizer]) -> None:
        self._get_tokenizer = get_tokenizer
        self._lock = threading.Lock()
        self._queues: dict[int | None, _Queue] = {}
        self._cache: OrderedDict[tuple[int | None, str], _Compiled] = OrderedDict()  # the least recently used first

    def ask(self, cursor: Cursor) -> None:
        """Starts on the mask that follows the cursor's tokens, and returns at once."""
        if cursor.asked == len(cursor.tokens):
            return
        with self._lock:
            if not (queue := self._queues.get(cursor.owner)):
                queue, owner = _Queue(), cursor.owner
                try:
                    compiling.start_thread(lambda: self._serve(owner, queue), STACK_BYTES)
                except RuntimeError as error:
                    cursor.answer = Answer(0, error=_our_failure(error))
                    return
                self._queues[owner] = queue
            cursor.asked = len(cursor.tokens)
            queue.cursors.put(ref(cursor))

    def wait(self, cursor: Cursor, briefly: bool) -> None:
        if not cursor.is_answered and (queue := self._queues.get(cursor.owner)):
            queue.wait_briefly(cursor) if briefly else queue.wait(cursor, None)

    def _serve(self, owner: int | None, queue: _Queue) -> None:
        while True:
            try:
                self._answer(queue.cursors.get(timeout=IDLE_SECONDS))
            except Empty:
                with self._lock:
                    if queue.cursors.empty():
                        del self._queues[owner]
                        return
            with queue.answered:
                queue.answered.notify()

    def _answer(self, reference: ref[Cursor]) -> None:
        if (cursor := reference()) is None or cursor.is_answered:
            return
        try:
            cursor.answer = self._compute(cursor, len(cursor.tokens))
        except SequenceError as error:
            cursor.answer = Answer(0, error=error.with_traceback(None))
        except BaseException as error:  # a panic in Rust is not an Exception
            cursor.answer = Answer(0, error=_our_failure(error))

    def _compute(self, cursor: Cursor, position: int) -> Answer:
        compiled, is_new = self._compiled(cursor)
        key, started = (cursor.owner, compiled.text), time.thread_time()
        matcher, consumed = compiled.copies.get(cursor) or (compiled.start.deep_copy(), 0)
        if cursor.prefix and cursor not in compiled.copies:
            prefix = self._get_tokenizer().tokenize_str(cursor.prefix)
            if matcher.validate_tokens(prefix) < len(prefix):
                return Answer(position, is_off=True)
            matcher.consume_tokens(prefix)
        for at in range(consumed, position, REPLAY_TOKENS):
            if at > consumed:
                time.sleep(0)
            matcher.consume_tokens(cursor.tokens[at : min(at + REPLAY_TOKENS, position)])
        is_complete, bits = matcher.is_stopped(), matcher.compute_bitmask()
        if fault := compiling.fault_of(matcher):
            with self._lock:
                self._cache.pop(key, None)
            if not is_new:  # Other choices may have used up the lexer's states, so this one gets a new lexer.
                return self._compute(cursor, position)
            raise SequenceError("invalid_value", f"The schema allows no way to go on, or is too complex: {fault}.")

        compiled.copies[cursor] = matcher, position
        building = time.thread_time() - started - STEADY_SECONDS * max(1, position - consumed)
        if building > 0 or is_new:
            compiled.size += max(0, building) * GROWTH_BYTES_PER_SECOND
            self._evict()
        return Answer(position, bits, is_complete)

    def _compiled(self, cursor: Cursor) -> tuple[_Compiled, bool]:
        """Returns the cursor's grammar, and whether it has only now been compiled."""
        text = cursor.text = cursor.text or self._text_of(cursor)
        key = cursor.owner, text
        with self._lock:
            if compiled := self._cache.get(key):
                self._cache.move_to_end(key)
                compiled.schema = cursor.schema
                return compiled, False
        tokenizer = self._get_tokenizer()
        verdict = compiling.examine(text, COMPILE_SECONDS, cursor.owner)
        if verdict.fault:
            raise SequenceError("invalid_value", f"The schema cannot be compiled: {verdict.fault}.")
        start = compiling.compile_schema(text, tokenizer, verdict.forces_text)
        compiled = _Compiled(text, cursor.schema, start, max(verdict.memory, 2**20))
        with self._lock:
            self._cache[key] = compiled
        return compiled, True

    def _text_of(self, cursor: Cursor) -> str:
        with self._lock:
            known = next((each.text for each in self._cache.values() if each.schema is cursor.schema), None)
        return known or json.dumps(cursor.schema)

    def _evict(self) -> None:
        """Grammars that no choice follows go first, and then those of the user who holds the most memory."""
        evicted = []  # they are freed after the lock is released
        with self._lock:
            while sum(compiled.size for compiled in self._cache.values()) > CACHE_BYTES:
                held: Counter[int | None] = Counter()
                for (owner, _), compiled in self._cache.items():
                    held[owner] += int(compiled.size)
                key = min(self._cache, key=lambda key: (bool(self._cache[key].copies), -held[key[0]]))
                evicted.append(self._cache.pop(key))


def _our_failure(error: BaseException) -> SequenceError:
    log.error("A grammar failed", exc_info=error)
    return SequenceError("engine_error", "The engine could not follow the schema. Its log has the cause.")
