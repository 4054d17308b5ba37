"""What a request's page in the admin shows."""

import json
from datetime import datetime
from typing import Any

from requests_app.admin.pages import format_interval, format_time
from requests_app.api.control.stored_records import stored_input
from requests_app.auth.callers import Caller
from requests_app.core import database, json_text
from requests_app.core.redaction import redacted_error, without_quotes
from requests_app.core.reply_memory import Meter, TooLargeError
from requests_app.lifecycle import outputs
from requests_app.lifecycle.outputs import OutputDelta, Piece, StoredChoice
from requests_app.models import Request
from requests_app.models.fields import printable
from requests_app.models.processes import shown_weights

SHOWN_BYTES = 2**21  # of the stored input, and again of the stored output. The page links to the rest
SHOWN_CHOICES = 128


def describe(record: Request, caller: Caller) -> dict[str, Any]:
    may_read = caller.may_read(record.user_id)
    shows_texts = may_read and not record.blanked_at
    error = record.error if shows_texts else redacted_error(record.status, record.error)
    facts = {
        "User": record.user,
        "Key": record.key or "staff login",
        "End user": record.end_user,
        "Label": record.label,
        "Session": record.session,
        "Tools left out": record.omitted_tools and ", ".join(record.omitted_tools),
        "Model": record.model,
        "Weights": Request.objects.values_list(shown_weights(), flat=True).get(pk=record.pk),
        "Route": f"{record.endpoint}, over {record.get_transport_display()}{', in the background' * record.background}",
        "Priority": record.priority or None,
        "Prompt tokens": f"{record.prompt_tokens} ({record.cached_tokens} from the cache)",
        "Completion tokens": None if record.is_live else record.completion_tokens,
        "Counts": "estimated" if record.counts_estimated else None,
        "Time in the queue": format_interval(record.created_at, record.started_at),
        "Time to first token": format_interval(record.created_at, record.first_token_at),
        "Total time": format_interval(record.created_at, record.finished_at),
        "Attempts": record.attempts,
        "Abort reason": record.abort_reason,
        "Aborted by": record.aborted_by,
        "Aborted via": record.abort_via,
        "Abort note": record.abort_note or None,
        "Error": error and f"{error['code']}: {error['message']}",
    }
    withheld = None
    if record.blanked_at:
        withheld = f"The texts were blanked at {format_time(record.blanked_at)}."
    elif not may_read:
        withheld = "Reading another user's prompts and outputs needs the permission view_text."
    choices = outputs.stored_choices([record.pk])[record.pk]
    shown_input, is_cut = _input(record) if shows_texts else (None, False)
    shown_choices, meter = [], Meter(SHOWN_BYTES)
    for choice in choices[:SHOWN_CHOICES]:
        pieces: list[Piece] = []
        try:
            for piece in outputs.each_piece(choice, not record.is_live, meter) if shows_texts else ():
                pieces.append((piece[0], piece[1] and piece[1] | {"logprobs": []}))
        except TooLargeError:
            is_cut = True
            break
        finally:
            shown_choices.append(_choice(choice, OutputDelta.of(pieces)))
    return {
        "record": record,
        "facts": [(name, printable(str(value))) for name, value in facts.items() if value is not None],
        "withheld": withheld,
        "input": printable(shown_input),
        "choices": shown_choices,
        "is_cut": is_cut or len(choices) > SHOWN_CHOICES,
        "timeline": _timeline(record, shows_texts),
    }


def _input(record: Request) -> tuple[str, bool]:
    """Returns the body, and whether that is only its start. One that is too large to parse is shown as it is stored."""
    text = ""
    for more in stored_input(record.pk, record.public_id, Meter()):
        if len(text := text + more) > SHOWN_BYTES:
            return text[:SHOWN_BYTES], True
    shown, length = [], 0
    for part in json.JSONEncoder(indent=2, ensure_ascii=False).iterencode(json_text.loads(text or "null")):
        shown.append(part)
        if (length := length + len(part)) > 2 * SHOWN_BYTES:  # Indenting can make it sixty times as long.
            return text, False
    return "".join(shown), False


def _choice(choice: StoredChoice, output: OutputDelta) -> tuple[Any, str | None, list[tuple[str, str | None]]]:
    """Returns the choice, its text, and a heading and a text for each of its other parts."""
    calls = "\n".join(f"{call['name']}({call['arguments']})" for call in output.calls)
    others = {"Thinking": output.reasoning, "Tool calls": calls, "Unfinished tool call": output.call_text}
    shown = [(name, printable(text)) for name, text in others.items() if text]
    return choice._asdict() | {"index": choice.number}, printable(output.text), shown


def _timeline(record: Request, shows_texts: bool) -> list[dict[str, Any]]:
    """Returns each event, with the time until the next one, and that time as a percentage of the total."""
    steps: list[tuple[datetime, str, Any]] = [
        (e.at, e.kind, e.engine or printable(e.cause if shows_texts else e.cause and without_quotes(e.cause)))
        for e in record.events.select_related("engine")
    ]
    if first := record.first_token_at:
        steps.insert(sum(at < first for at, _, _ in steps), (first, "first token", None))
    ends = [at for at, _, _ in steps[1:]] + [database.now() if record.is_live else None]
    whole = ((ends[-1] or steps[-1][0]) - record.created_at).total_seconds() or 1
    return [
        {
            "at": format_time(at),
            "kind": kind,
            "detail": detail,
            "lasted": format_interval(at, end),
            "share": end and f"{100 * (end - at).total_seconds() / whole:.2f}",
        }
        for (at, kind, detail), end in zip(steps, ends, strict=True)
    ]
