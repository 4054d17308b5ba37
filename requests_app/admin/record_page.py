"""What a request's page in the admin shows."""

import json
from typing import Any

from requests_app import outputs
from requests_app.admin.display import interval, moment, printable
from requests_app.models import Request


def describe(record: Request) -> dict[str, Any]:
    facts = {
        "User": record.user,
        "Key": record.key or "staff login",
        "End user": record.end_user,
        "Label": record.label,
        "Model": record.revision or record.model,
        "Route": f"{record.endpoint}, over {record.get_transport_display()}{', in the background' * record.background}",
        "Priority": record.priority or None,
        "Prompt tokens": f"{record.prompt_tokens} ({record.cached_tokens} from the cache)",
        "Completion tokens": record.completion_tokens,
        "Time in the queue": interval(record.created_at, record.started_at),
        "Time to first token": interval(record.created_at, record.first_token_at),
        "Total time": interval(record.created_at, record.finished_at),
        "Attempts": record.attempts,
        "Abort reason": record.abort_reason,
        "Aborted by": record.aborted_by,
        "Aborted via": record.abort_via,
        "Abort note": record.abort_note or None,
        "Error": record.error and f"{record.error['code']}: {record.error['message']}",
    }
    return {
        "record": record,
        "facts": [(name, printable(str(value))) for name, value in facts.items() if value is not None],
        "input": printable(json.dumps(record.body.input, indent=2, ensure_ascii=False)),
        "choices": [(choice, printable(text)) for choice, text in outputs.with_texts(record)],
        "events": [(moment(event.at), event.kind, event.engine) for event in record.events.select_related("engine")],
    }
