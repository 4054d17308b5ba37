"""Converts what earlier releases stored to the one form that is read now: cards, parameters, needs and outputs."""

import json
from typing import Any

from django.db import migrations
from django.db.models import F, Q

from requests_app.models.fields import compact_json

PENALTIES = ("presence_penalty", "frequency_with_repetition_penalty", "repetition_penalty_above_2")
FEATURES = ("prompt_logprobs", "min_tokens", "stop_token_ids", "return_token_ids", "thinking_before_schema", *PENALTIES)
FORMAT_PREFIX = "response_format="
CHUNK_PIECES = 500
PARAMETERS = {
    **dict.fromkeys(["max_tokens", "top_logprobs", "thinking", "schema", "call_schemas", "dimensions"]),
    **dict.fromkeys(["temperature", "top_p", "repetition_penalty"], 1.0),
    **dict.fromkeys(["min_p", "frequency_penalty", "presence_penalty"], 0.0),
    **dict.fromkeys(["top_k", "seed", "min_tokens", "unpooled_tokens"], 0),
    **dict.fromkeys(["ignore_eos", "return_token_ids", "is_reply", "must_call"], False),
    **{name: list[Any]() for name in ("stop", "stop_token_ids", "prediction", "echoes", "tools", "first_segments")},
    **{name: dict[str, Any]() for name in ("logit_bias", "checked_schemas", "tool_origins")},
    **{"n": 1, "cache_salt": "", "parallel_tool_calls": True, "task": "generate"},
}


def convert_cards(apps: Any, schema_editor: Any) -> None:
    """Every engine that has loaded gets a card of its own, which names what it can do and not what it cannot."""
    for engine in apps.get_model("requests_app", "Process").objects.filter(revision__isnull=False).iterator(100):
        revision = apps.get_model("requests_app", "ModelRevision").objects.defer("tokenizer").get(pk=engine.revision_id)
        card = json.loads(engine.card) if engine.card else revision.card
        old = card["features"]
        formats = [name.removeprefix(FORMAT_PREFIX) for name in old if name.startswith(FORMAT_PREFIX)]
        features = [name for name in old if not name.startswith((FORMAT_PREFIX, "no_"))]
        features += [name for name in PENALTIES if "completions" in old and f"no_{name}" not in old]
        engine.card = compact_json(card | {"features": features, "response_format": formats[0] if formats else None})
        engine.context = card["max_length"]
        engine.features = sum(1 << place for place, name in enumerate(FEATURES) if name in features)
        engine.weights = engine.weights or f"fingerprint {revision.fingerprint}"
        engine.save(update_fields=["card", "context", "features", "weights"])


def convert_requests(apps: Any, schema_editor: Any) -> None:
    requests, revisions, bodies = (
        apps.get_model("requests_app", name).objects for name in ("Request", "ModelRevision", "Body")
    )
    for pk, fingerprint in revisions.values_list("pk", "fingerprint"):
        requests.filter(revision=pk, weights=None).update(weights=f"fingerprint {fingerprint}")
    live = requests.filter(finished_at=None)
    live.filter(context_needed=None).update(context_needed=F("prompt_tokens") + 1, features_needed=0)
    for pk in list(live.values_list("pk", flat=True)):
        for params in bodies.filter(request=pk, params__isnull=False).values_list("params", flat=True):
            forwarded = params.pop("forwarded", None)
            bodies.filter(request=pk).update(params=PARAMETERS | params, **{"prompts": forwarded} if forwarded else {})


def count_reasoning(apps: Any, schema_editor: Any) -> None:
    """The first release did not count a response's thinking, and worked it out from its output for each reply."""
    requests, choices, chunks = (
        apps.get_model("requests_app", name).objects for name in ("Request", "Choice", "Chunk")
    )
    uncounted = requests.filter(endpoint="responses", reasoning_tokens=None, blanked_at=None, pieces__gt=0)
    for pk in list(uncounted.values_list("pk", flat=True)):
        stored = chunks.filter(choice__request=pk).values_list("data", flat=True)
        count = sum(bool(marks and marks.get("reasoning")) for data in stored for marks in data.get("marks", ()))
        count += choices.filter(~Q(held=""), request=pk, held_part="reasoning", finish_reason__isnull=False).count()
        requests.filter(pk=pk).update(reasoning_tokens=count)


def split_long_chunks(apps: Any, schema_editor: Any) -> None:
    chunks = apps.get_model("requests_app", "Chunk").objects
    for pk in list(chunks.filter(count__gt=2 * CHUNK_PIECES).values_list("pk", flat=True)):
        whole = chunks.get(pk=pk)
        whole.delete()
        for start in range(0, whole.count, CHUNK_PIECES):
            data = {name: values[start : start + CHUNK_PIECES] for name, values in whole.data.items()}
            chunks.create(choice_id=whole.choice_id, first=whole.first + start, count=len(data["ids"]), data=data)


class Migration(migrations.Migration):
    dependencies = [("requests_app", "0019_references_of_stored_data")]

    operations = [
        migrations.RunPython(step) for step in (convert_cards, convert_requests, count_reasoning, split_long_chunks)
    ]
