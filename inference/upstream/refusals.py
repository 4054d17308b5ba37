"""Reads an upstream's error, in whichever shape it comes, and decides what kind it is.

Providers agree on neither statuses nor codes. One 429 ends in a second and another never, and a wrong key can be a
400. So the words count too.
"""

import re
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz
from typing import Any

from inference.upstream.errors import DeclinedError, OverloadedError, RefusedError, UpstreamError, UpstreamLostError

MESSAGE_LENGTH = 300
WORDS_LENGTH = 4000
OVERLOADED = (429, 498, 503, 529)
BAD_BODY = (400, 413, 422)
TIMED_OUT = (408, 504, 520, 524, 598)  # a gateway gave up, and the model behind it may have gone on
STATUSES = {
    **dict.fromkeys(["rate_limit_error", "rate_limit_exceeded", "insufficient_quota", "RESOURCE_EXHAUSTED"], 429),
    **dict.fromkeys(["invalid_request_error", "context_length_exceeded", "INVALID_ARGUMENT"], 400),
    "authentication_error": 401,
    "overloaded_error": 529,
}


def any_of(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(patterns), re.IGNORECASE)


BAD_KEY = any_of("incorrect api key", "api key not valid", "valid api key", "api key expired", "api_key_invalid")
NO_MODEL = any_of("model_not_found", "invalid[ _]model", "unknown[ _]model", "model not exist", "not a valid model")
NO_BALANCE = any_of(
    "insufficient[ _](quota|balance|credits|funds)",
    "exceeded_current_quota",
    "exceeded your current quota(?!.*resource_exhausted)",  # Gemini says that of a limit for a minute too
    "credit balance is too low",
    "(spend|spending|billing_hard)[ _]limit",
    "(available|any|out of) credits",
    r"\blimit: 0\b",
    "余额不足",
)
ABOVE_LIMIT = any_of("request too large", "would exceed.{0,40}on its own")
LIMIT_AND_REQUEST = any_of(r"limit:? (\d{1,12}),(?: used:? \d+,)? requested:? ~?(\d{1,12})")
DAILY_LIMIT = any_of("per.?day", "daily")
OVERFLOW = any_of(
    "context.(length|size|window|limit)",
    "(prompt|input|conversation)s? (is |are )?too (long|large)",
    "too many (input )?tokens",
    "maximum (prompt|input) length",
    "input token count.{0,40}exceeds",
    "input tokens exceed",
    "exceeded model token limit",
    "reduce the length of the messages",
    r"`inputs` (tokens|must have less)",
)
MODERATED = any_of("flagged", "moderation", "guardrail", "content.(violates|policy|filter)")
LARGE_OUTPUT = any_of(r"max_(completion_|output_)?tokens\W* (is too|is greater|must|should|cannot|exceeds)")


def read_error(
    opening: str, status: int | None, reply: Any, key: str, headers: Mapping[str, str] | None = None
) -> UpstreamError:
    """`opening` continues "The upstream …". `reply` is the error's JSON or its text."""
    error, headers = _innermost(reply), headers or {}
    message = _message(error).replace(key, "[key]") if key else _message(error)
    message = " ".join(message[: 2 * WORDS_LENGTH].split())[:WORDS_LENGTH]
    names = [f"'{str(error[name])[:100]}'" for name in ("param", "code", "type", "status") if error.get(name)]
    words, retry_after = " ".join([message, *names]), _retry_after(error, headers)
    cause = f"{opening}: {message[:MESSAGE_LENGTH]}" if message else opening
    found = _classify(opening, cause, status, words, retry_after)
    if isinstance(found, OverloadedError | UpstreamLostError) and headers.get("X-Should-Retry") == "false":
        found = (DeclinedError if isinstance(found, OverloadedError) else UpstreamError)(cause, status, found.code)
    found.words, found.retry_after = words, retry_after
    if status in BAD_BODY and (said := BAD_KEY.search(words) or NO_BALANCE.search(words) or NO_MODEL.search(words)):
        found.evidence = said[0]
    return found


def status_in(event: dict[str, Any]) -> int | None:
    """A stream has already begun with 200, so an error in it gives its status as its code, or only has a name."""
    error = _innermost(event)
    given = [str(error.get(name)) for name in ("code", "status", "status_code", "type")]
    numbers = (int(each) for each in given if re.fullmatch("[45][0-9][0-9]", each))
    return next(numbers, None) or next(filter(None, map(STATUSES.get, given)), None)


def read_retry_after(header: str, now: float) -> float | None:
    """The seconds that the header asks to wait, as a number or as a date. None if it is neither."""
    with suppress(ValueError):
        return seconds if (seconds := float(header)) >= 0 else None
    with suppress(ValueError, OverflowError, IndexError):
        if date := parsedate_tz(header):
            return max(0, mktime_tz(date) - now)
    return None


def _classify(opening: str, cause: str, status: int | None, words: str, retry_after: float | None) -> UpstreamError:
    if status == 401 or (status in BAD_BODY and BAD_KEY.search(words)):  # its words may quote a part of the key
        fault = f"{opening}, so it does not accept Reins's key"
        return _with_fault(DeclinedError(fault, 401), fault)
    if status == 402 or NO_BALANCE.search(words):
        return _with_fault(DeclinedError(cause, status), f"{opening}, as its account has no balance or quota left")
    if status in (413, 429) and _is_above_limit(words):
        return DeclinedError(cause, status, "rate_limit_exceeded")
    if status == 429 and retry_after is None and DAILY_LIMIT.search(words):
        return _with_fault(DeclinedError(cause, status, "rate_limit_exceeded"), f"{opening}, as a daily limit is spent")
    if status in OVERLOADED:
        code = "rate_limit_exceeded" if status == 429 else "upstream_error"
        return _with_fault(OverloadedError(cause, status, code), f"{opening}, so its calls wait")
    if OVERFLOW.search(words) and not LARGE_OUTPUT.search(words):
        return RefusedError(cause, status, "context_length_exceeded")
    if status in (404, 405) or (status in BAD_BODY and NO_MODEL.search(words)):
        return _with_fault(DeclinedError(cause, status), f"{opening}, so check its URL and its name for the model")
    if status in BAD_BODY or (status == 403 and MODERATED.search(words)):
        return RefusedError(cause, status)
    if status is not None and status < 500 and status not in TIMED_OUT:
        return _with_fault(DeclinedError(cause, status), opening)
    lost = _with_fault(UpstreamLostError(cause, status), opening)
    lost.may_be_billed = status is None or status in TIMED_OUT
    return lost


def _with_fault(error: UpstreamError, fault: str) -> UpstreamError:
    error.fault = fault
    return error


def _is_above_limit(words: str) -> bool:
    """Whether the request alone is more than the upstream allows in a minute."""
    if figures := LIMIT_AND_REQUEST.search(words):
        return int(figures[2]) > int(figures[1])
    return bool(ABOVE_LIMIT.search(words) and re.search("per min|TPM|rate.?limit", words, re.IGNORECASE))


def _innermost(reply: Any) -> dict[str, Any]:
    if not isinstance(reply, dict):
        return {"message": reply}
    return reply | reply["error"] | {"error": None} if isinstance(reply.get("error"), dict) else reply


def _message(error: dict[str, Any]) -> str:
    said = next((error[name] for name in ("message", "error", "detail", "msg", "errors") if error.get(name)), "")
    said = said.get("detail", said) if isinstance(said, dict) else said
    text = "; ".join(map(_problem, said)) if isinstance(said, list) else str(said)
    metadata = error.get("metadata")  # OpenRouter has there what the provider behind it said
    return f"{text}: {metadata['raw']}" if isinstance(metadata, dict) and metadata.get("raw") else text


def _problem(entry: Any) -> str:
    """Pydantic's entries also repeat the input, whose words must not be taken for the upstream's."""
    if isinstance(entry, dict) and isinstance(entry.get("loc"), list):
        return f"{'.'.join(map(str, entry['loc']))}: {entry.get('msg')}"
    return str(entry.get("message", entry) if isinstance(entry, dict) else entry)


def _retry_after(error: dict[str, Any], headers: Mapping[str, str]) -> float | None:
    if (milliseconds := read_retry_after(headers.get("Retry-After-Ms", ""), time.time())) is not None:
        return milliseconds / 1000
    delay = re.search(r"'retryDelay': '([0-9.]+)s'", str(error.get("details")))  # Gemini's
    return read_retry_after(headers.get("Retry-After", delay[1] if delay else ""), time.time())
