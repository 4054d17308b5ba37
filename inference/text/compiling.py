"""Compiles a JSON schema with llguidance. Here a `schema` is the JSON of any `call_grammars.Source`.

A small schema can take minutes or gigabytes to compile, or overflow the stack. So `examine` tries each one in the
sandbox, and only a schema that has passed is compiled in a process that serves.
"""

import hashlib
import json
import math
import re
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from inference.text import call_grammars, sandbox
from inference.text.arguments import referred

TRIAL_BYTES = 32  # how much output a trial generates
TRIAL_STACK_BYTES = 8 * 2**20
VERDICTS_KEPT = 8192

# When only one text can follow, llguidance works out all of it at once, in order to tokenize it as the model would.
# That has no limit of its own, so it is turned off for a schema that may force more than these.
FORCED_BYTES = 500_000
FORCED_STRING_BYTES = 10_000

# Each optional property takes about five items in a row, so the default of 2,000 items fails at 500 of them.
_LIMITS = LLParserLimits(
    max_items_in_row=20_000,
    step_max_items=5_000_000,
    step_lexer_fuel=1_000_000,
    precompute_large_lexemes=False,  # that cost depends on the tokenizer, so a trial would not show it
    verbose_errors=False,  # verbose errors quote the output
)


@dataclass(frozen=True)
class Verdict:
    fault: str | None = None  # why the schema cannot be compiled
    forces_text: bool = False
    memory: int = 0  # the bytes that compiling takes
    seconds: float = 0  # the CPU time that reaching this verdict took, which is none if it was cached


_verdicts: OrderedDict[tuple[bytes, float], Verdict] = OrderedDict()
_lock = threading.Lock()


def examine(schema: str, seconds: float, owner: Hashable) -> Verdict:
    """Blocks while the schema is tried, under a budget of CPU time. Raises OSError if no process could try it."""
    key = hashlib.sha256(schema.encode()).digest(), seconds
    with _lock:
        if known := _verdicts.get(key):
            _verdicts.move_to_end(key)
            return known
    try:
        trial = sandbox.run(_try_on_thread, schema, seconds=seconds, owner=owner)
        verdict, spent = Verdict(*trial.value, trial.memory), trial.seconds
    except sandbox.SandboxError as error:
        verdict, spent = Verdict(f"it is too complex, and compiling it {error}"), seconds
    with _lock:
        _verdicts[key] = verdict
        if len(_verdicts) > VERDICTS_KEPT:
            _verdicts.popitem(last=False)
    return Verdict(verdict.fault, verdict.forces_text, verdict.memory, spent)


def compile_schema(schema: str, tokenizer: LLTokenizer, forces_text: bool) -> LLMatcher:
    """Releases the GIL. A matcher that could not be compiled has a `fault_of`."""
    options = json.dumps({"no_forcing": not forces_text})
    rules = call_grammars.rules_for(json.loads(schema), tokenizer)
    return LLMatcher(tokenizer, f"%llguidance {options}\n{rules}", log_level=0, limits=_LIMITS)


def fault_of(matcher: LLMatcher) -> str | None:
    """The matcher's error in one line, without its backtrace or its copy of the grammar."""
    if not matcher.is_error():
        return None
    message = re.split(r"<backtrace>|<state>|<non-verbose/>|\n +1 \| ", matcher.get_error())[0]
    message = " ".join(message.rpartition("failed to compile JSON schema:")[2].split())[:300].rstrip(".")
    if message.startswith("NoExtension"):
        return "it leads to a point where nothing can follow"
    if "symbols.len()" in message:
        return "it is too complex, and its grammar has more than 65,000 symbols"
    return message


def start_thread(target: Callable[[], object], stack_bytes: int) -> threading.Thread:
    """Starts a thread with a stack of this size, since the compiler recurses and systems' defaults differ."""
    thread = threading.Thread(target=target, name="grammar", daemon=True)
    with _lock:
        usual = threading.stack_size(stack_bytes)
        try:
            thread.start()
        finally:
            threading.stack_size(usual)
    return thread


def _try_on_thread(schema: str) -> tuple[str | None, bool]:
    results: list[tuple[str | None, bool]] = []

    def attempt() -> None:
        try:
            results.append(_try(schema))
        except BaseException as error:  # a panic in Rust is not an Exception
            results.append((f"the compiler fails with {type(error).__name__}: {str(error)[:200]}", False))

    start_thread(attempt, TRIAL_STACK_BYTES).join()
    return results[0]


def _try(schema: str) -> tuple[str | None, bool]:
    """Compiles the schema and starts an output, since some faults show only in a mask."""
    source = json.loads(schema)
    if isinstance(source, list) and source[0] in call_grammars.CONSTRAINTS:
        forces_text = False  # Nothing here can measure how much one forces.
    else:
        forces_text = all(map(_forces_little, [source] if isinstance(source, dict) else source[1].values()))
    matcher = compile_schema(schema, LLTokenizer("byte", slices=[]), forces_text)
    for _ in range(TRIAL_BYTES):
        allowed = matcher.compute_logit_bias()
        # It opens objects and lists and closes strings, which leads it furthest into the schema.
        choice = next((byte for byte in (*b'{["', *range(256)) if allowed[byte]), None)
        if choice is None or matcher.is_stopped():
            break
        matcher.consume_token(choice)
    return fault_of(matcher), forces_text


def _forces_little(root: dict[str, Any] | None) -> bool:
    """Whether the text that the schema can force in one run is sure to be short."""
    known: dict[int, tuple[float, float]] = {}

    def measure(node: Any) -> tuple[float, float]:
        """Bounds the size of the forced text with each list written once, and how often lists can repeat it."""
        if not isinstance(node, dict):
            return 1, 1
        if id(node) not in known:
            size, repeats = _own_size(node), float(max(1, node.get("minItems", 1), node.get("minProperties", 1)))
            for keyword, value in node.items():
                if parts := [measure(part) for part in _subschemas(keyword, value, root)]:
                    sizes, counts = zip(*parts, strict=True)
                    size += sum(sizes)
                    repeats *= math.prod(counts) if keyword == "allOf" else max(counts)
            known[id(node)] = size, repeats
        return known[id(node)]

    try:
        return math.prod(measure(root)) <= FORCED_BYTES
    except (RecursionError, LookupError, TypeError, ValueError, AttributeError, OverflowError):
        return False  # The schema is recursive, or else it is malformed and the compiler will say how.


def _own_size(node: dict[str, Any]) -> float:
    """Bounds the text that a schema's own keywords can force, leaving its subschemas aside."""
    strings = [node.get("const"), *node.get("enum", ()), *node.get("required", ()), *node.get("properties", ())]
    sizes = [len(json.dumps(string)) + 4 for string in strings] + [node.get("minLength", 0)]
    for pattern in node.get("pattern", ""), *node.get("patternProperties", ()):
        counts = [max(1, int(count)) for count in re.findall(r"\)\{\s*(\d+)", pattern)]  # these may nest
        longest = max((int(count) for count in re.findall(r"[^)]\{\s*(\d+)", pattern)), default=0)
        sizes.append(len(pattern) * max(1, longest) * math.prod(counts))
    return sum(sizes) if max(sizes) <= FORCED_STRING_BYTES else math.inf


def _subschemas(keyword: str, value: Any, root: Any) -> list[Any]:
    if keyword == "$ref":
        return [referred(value, root)]
    if keyword in ("properties", "patternProperties"):
        return list(value.values())
    if keyword in ("allOf", "anyOf", "oneOf", "items", "prefixItems", "additionalItems", "additionalProperties"):
        return value if isinstance(value, list) else [value]
    return []
