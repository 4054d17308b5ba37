"""What a request's page in the admin shows."""

import json
from collections import deque
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from requests_app.admin import turns
from requests_app.admin.formats import format_interval, format_time
from requests_app.admin.pages import url
from requests_app.api.control.stored_records import stored_input
from requests_app.auth.callers import Caller
from requests_app.core import database, json_text, money
from requests_app.core.redaction import redacted_error, without_quotes
from requests_app.core.reply_memory import Meter, TooLargeError
from requests_app.lifecycle import outputs, queue, versions
from requests_app.lifecycle.outputs import OutputDelta, Piece
from requests_app.models import Request
from requests_app.models.fields import printable
from requests_app.reporting import events

SHOWN_BYTES = 2**21  # of the stored input, and again of the stored output. The page links to the rest
SHOWN_CHOICES = 128
SHOWN_TURNS = 300


@dataclass(frozen=True)
class Texts:
    """As much of a request's input and output as a page shows."""

    withheld: str | None  # why there are no texts
    stored: str
    body: Any  # None if it is too large to parse
    turns: list[turns.Turn]
    choices: list[dict[str, Any]]
    is_cut: bool


def describe(record: Request, caller: Caller) -> dict[str, Any]:
    texts = read_texts(record, caller)
    timeline = _timeline(record, caller, not texts.withheld)
    return {
        "record": record,
        "texts": texts,
        "raw": printable(_indented(texts)),
        "settings": turns.settings(texts.body),
        "error": error_of(record, texts),
        "is_streamed": record.is_live and not (texts.withheld or texts.is_cut or record.has_vectors),
        "facts": [
            (name, printable(str(value)), link) for name, value, link in _facts(record, caller) if value is not None
        ],
        "timeline": timeline,
        "waits": record.status == Request.Status.QUEUED and timeline and timeline[-1]["detail"],
        "may_abort": record.is_live and caller.abort_scope().requests.filter(pk=record.pk).exists(),
        "threads": [(kind, _thread(record, kind)) for kind in ("session", "conversation") if getattr(record, kind)],
    }


def error_of(record: Request, texts: Texts) -> str | None:
    error = redacted_error(record.status, record.error) if texts.withheld else record.error
    return printable(f"{error['code']}: {error['message']}") if error else None


def read_texts(record: Request, caller: Caller, most_bytes: int = SHOWN_BYTES) -> Texts:
    withheld = None
    if record.blanked_at:
        withheld = f"The texts were blanked at {format_time(record.blanked_at)}."
    elif not caller.may_read(record.user_id, record.key_id):
        withheld = "Reading another user's prompts and outputs needs the permission view_text."
    stored, is_cut = ("", False) if withheld else _input(record, most_bytes)
    body = json_text.loads(stored) if stored and not is_cut else None
    said = _last_turns(body)
    choices = outputs.stored_choices([record.pk])[record.pk]
    shown, meter = [], Meter(most_bytes)
    for choice in choices[:SHOWN_CHOICES]:
        pieces: list[Piece] = []
        try:
            for piece in () if withheld else outputs.each_piece(choice, not record.is_live, meter):
                pieces.append((piece[0], piece[1] and piece[1] | {"logprobs": [], "prompt_logprobs": []}))
        except TooLargeError:
            is_cut = True
            break
        finally:
            output = OutputDelta.of(pieces)
            parts = {"text": printable(output.text), "thinking": printable(output.reasoning)}
            shown.append(choice._asdict() | parts | {"calls": turns.of_output(output)})
    is_cut = is_cut or len(choices) > SHOWN_CHOICES or len(said) > SHOWN_TURNS
    return Texts(withheld, stored, body, list(said)[-SHOWN_TURNS:], shown, is_cut)


def _last_turns(body: Any) -> deque[turns.Turn]:
    """A large body may have a great many turns, so those that would not be shown are not read."""
    if isinstance(body, dict):
        body = {name: value[-SHOWN_TURNS - 1 :] if _is_list_of_turns(value) else value for name, value in body.items()}
    return deque(turns.of_input(body), SHOWN_TURNS + 1)


def _is_list_of_turns(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and not isinstance(value[0], int)


def _input(record: Request, most_bytes: int) -> tuple[str, bool]:
    """Returns the stored body, and whether that is only its start."""
    text = ""
    for more in stored_input(record.pk, record.public_id, Meter()):
        if len(text := text + more) > most_bytes:
            return text[:most_bytes], True
    return text, False


def _indented(texts: Texts) -> str:
    """A body that is too large to parse, or to indent, is shown as it is stored."""
    if texts.body is None:
        return texts.stored
    shown, length = [], 0
    for part in json.JSONEncoder(indent=2, ensure_ascii=False).iterencode(texts.body):
        shown.append(part)
        if (length := length + len(part)) > 2 * SHOWN_BYTES:  # Indenting can make it sixty times as long.
            return texts.stored
    return "".join(shown)


def _thread(record: Request, kind: str) -> str:
    return url("request_thread", **{kind: printable(getattr(record, kind))}, user=record.user.get_username())


def _facts(record: Request, caller: Caller) -> list[tuple[str, Any, str | None]]:
    """Each fact's name and value, and the page that it links to."""

    def filtered(title: str, name: str, value: Any) -> tuple[str, Any, str | None]:
        return title, value, value and url("request_changelist", **{name: printable(str(value))})

    key, key_page = record.key, None
    if key and caller.can_in(key.team_id, "view_apikey"):
        key_page = url("apikey_change", key.pk)
    route = f"{record.endpoint}, over {record.get_transport_display()}{', in the background' * record.background}"
    cached = record.all_cached_tokens if caller.can("view_request") else record.cached_tokens
    plain = {
        "Custom id": record.custom_id,
        "Tools left out": record.omitted_tools and ", ".join(record.omitted_tools),
        "Fields left out": record.omitted_fields and ", ".join(record.omitted_fields),
        "Weights": record.weights,
        "Weight versions": ", ".join(_versions(record)) or None,
        "Route": route,
        "Goes on from": record.continues if record.transport == Request.Transport.LIBRARY else None,
        "Priority": record.priority or None,
        "Queue position": queue.positions([record.pk]).get(record.pk) if record.status == "queued" else None,
        "Prompt tokens": f"{record.prompt_tokens:,} ({cached:,} from the cache)",
        "Completion tokens": f"{record.completion_tokens:,}",
        "Counts": "estimated" if record.counts_estimated else None,
        "Cost": None if record.cost is None else money.as_text(record.cost),
        "Time to first token": format_interval(record.created_at, record.first_token_at),
        "Total time": format_interval(record.created_at, record.finished_at),
        "Attempts": record.attempts if record.attempts > 1 else None,
        "Abort reason": record.abort_reason,
        "Aborted by": record.aborter_name,
        "Aborted via": record.abort_via and record.get_abort_via_display(),
        "Abort note": record.abort_note or None,
    }
    return [
        filtered("User", "user", record.user),
        filtered("Team", "team", record.team),
        ("Key", key or "staff login", key_page),
        filtered("End user", "end_user", record.end_user),
        filtered("Label", "label", record.label),
        ("Session", record.session, record.session and _thread(record, "session")),
        ("Conversation", record.conversation, record.conversation and _thread(record, "conversation")),
        filtered("Model", "model", record.model),
        filtered("Batch", "batch", record.batch),
        *((name, value, None) for name, value in plain.items()),
    ]


def _versions(record: Request) -> list[str]:
    """It is empty unless the model's weights have been updated."""
    if not (starts := versions.read([record.pk])[record.pk]):
        return []
    choices = outputs.stored_choices([record.pk])[record.pk]
    spans = (span for each in choices for span in versions.as_spans(starts[each.number], each.completion_tokens))
    return list(dict.fromkeys(span["version"] for span in spans))


def _timeline(record: Request, caller: Caller, shows_texts: bool) -> list[dict[str, Any]]:
    """Returns each phase, with how long it lasted, and that time as a percentage of the total."""
    sees_engines, first = caller.can("view_request"), record.first_token_at
    steps: list[tuple[datetime, str, Any]] = []
    for event in events.read([record.pk]).get(record.pk, ()):
        cause = event.cause if shows_texts else event.cause and without_quotes(event.cause)
        if event.kind == Request.Status.QUEUED:
            again = "waiting" if (cause or "").startswith("The upstream") else "recovery"
            steps.append((event.at, again if steps else "queue", printable(cause)))
        elif event.kind == Request.Status.RUNNING:
            phase = "computing" if record.has_vectors else "decoding" if first and first <= event.at else "prefill"
            steps.append((event.at, phase, sees_engines and event.engine and f"on {event.engine}"))
        else:
            by = record.aborter_name and f"by {record.aborter_name}"
            steps.append((event.at, event.kind, printable(by or record.abort_reason or cause)))
    if first and (prefills := [place for place, (_, phase, _) in enumerate(steps) if phase == "prefill"]):
        steps.insert(prefills[-1] + 1, (first, "decoding", None))
    if not steps:
        return []
    ends = [at for at, _, _ in steps[1:]] + [database.now() if record.is_live else None]
    whole = ((ends[-1] or steps[-1][0]) - record.created_at).total_seconds() or 1
    return [
        {
            "at": f"{at:%H:%M:%S.%f}"[:-3],
            "phase": phase,
            "detail": detail,
            "lasted": format_interval(at, end),
            "share": end and f"{100 * (end - at).total_seconds() / whole:.2f}",
        }
        for (at, phase, detail), end in zip(steps, ends, strict=True)
    ]
