"""What a request's page in the admin shows."""

import json
from datetime import datetime
from typing import Any

from requests_app.admin.pages import format_interval, format_time
from requests_app.auth.callers import Caller
from requests_app.core import database
from requests_app.lifecycle import outputs
from requests_app.lifecycle.outputs import OutputDelta
from requests_app.models import Choice, Request
from requests_app.models.fields import printable


def describe(record: Request, caller: Caller) -> dict[str, Any]:
    may_read, error = caller.may_read(record.user_id), record.error
    if record.status == Request.Status.REJECTED and not may_read:
        error = Request.redact_error(error)
    facts = {
        "User": record.user,
        "Key": record.key or "staff login",
        "End user": record.end_user,
        "Label": record.label,
        "Model": record.revision or record.model,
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
    return {
        "record": record,
        "facts": [(name, printable(str(value))) for name, value in facts.items() if value is not None],
        "withheld": withheld,
        "input": None if withheld else printable(json.dumps(record.body.input, indent=2, ensure_ascii=False)),
        "choices": [_choice(*each) for each in outputs.read_choices(record, not withheld)],
        "timeline": _timeline(record),
    }


def _choice(choice: Choice, output: OutputDelta | None) -> tuple[Choice, str | None, list[tuple[str, str | None]]]:
    """Returns the choice, its text, and a heading and a text for each of its other parts."""
    output = output or OutputDelta()
    calls = "\n".join(f"{call['name']}({call['arguments']})" for call in output.calls)
    others = {"Thinking": output.reasoning, "Tool calls": calls, "Unfinished tool call": output.call_text}
    return choice, printable(output.text), [(name, printable(text)) for name, text in others.items() if text]


def _timeline(record: Request) -> list[dict[str, Any]]:
    """Returns each event, with the time until the next one, and that time as a percentage of the total."""
    events = record.events.select_related("engine")
    steps: list[tuple[datetime, str, Any]] = [(e.at, e.kind, e.engine or printable(e.cause)) for e in events]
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
