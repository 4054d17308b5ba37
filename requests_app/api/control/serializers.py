"""The JSON of the control API. The serializers of requests only describe it, as building it with them is too slow."""

from datetime import datetime
from functools import cache
from typing import Any, NamedTuple

from django.db.models import F, IntegerField, QuerySet, Value
from django.db.models.functions import Coalesce
from rest_framework import serializers

from requests_app.auth.callers import Caller
from requests_app.core import money
from requests_app.core.redaction import redacted_error
from requests_app.lifecycle import queue
from requests_app.models import ApiKey, AuditEntry, Event, Pause, Process, Request
from requests_app.models.fields import AnyTextField
from requests_app.models.teams import LIMITS

_MEANINGS = {
    "label": "The caller's own name for it, from `request_id` or X-Request-Id. It need not be unique.",
    "end_user": "The body's `user` or else `safety_identifier`, or a browser token's end user.",
    "session": "From X-Session-Id, or a coding agent's own header.",
    "prompt_tokens": "Each prompt counts once, whatever `n` is.",
    "completion_tokens": "Those that were committed. An end token counts too.",
    "cached_tokens": "From the prefix cache. For an upstream's shared cache, it is 0 without `view_request`.",
    "reasoning_tokens": "The output tokens that were thinking.",
    "accepted_prediction_tokens": "Draft tokens that proved right.",
    "rejected_prediction_tokens": "Draft tokens that proved wrong.",
    "counts_estimated": "Whether an upstream has given no exact count.",
    "started_at": "When an engine first claimed it. An upstream's refusal makes it null again.",
    "blanked_at": "When its texts were removed. `input` and each `text` are then null.",
    "carried_at": "When a line that waited for money was taken up on a later day, on which it then counts.",
    "aborted_by": "A user's name or, from the shell, that of the system account.",
    "attempts": "How often an engine has claimed it. Preemption inside an engine does not count.",
    "custom_id": "That of its line in a batch.",
}


class EventSerializer(serializers.ModelSerializer):
    class Meta:
        model = Event
        fields = ["at", "kind", "cause"]
        extra_kwargs = {"cause": {"required": False, "help_text": "Of a requeue, unless the engine stopped cleanly."}}


class SummarySerializer(serializers.ModelSerializer):
    """A request without its texts."""

    id = serializers.CharField(source="public_id")
    user = serializers.CharField(source="user.username")
    key = serializers.CharField(source="key.public_id", allow_null=True, help_text="Null for a login.")
    team = serializers.CharField(source="team.name", allow_null=True)
    batch = serializers.CharField(source="batch.public_id", allow_null=True)
    queue_position = serializers.IntegerField(
        allow_null=True, help_text="While it is queued. 1 is next. It can rise, since users take turns."
    )
    cost = serializers.CharField(allow_null=True, help_text="So far. Null if the model has no price.")
    error = serializers.DictField(
        allow_null=True, help_text="Why it failed or was rejected, in the shape of the API's errors."
    )
    weights = serializers.CharField(
        allow_null=True, help_text="`commit HASH` or `fingerprint HASH`, and then any quantization, or `upstream NAME`."
    )
    omitted_fields = serializers.ListField(
        child=serializers.CharField(),
        allow_null=True,
        help_text="Hints and opaque parts that were left out, since a chat upstream refuses them.",
    )
    omitted_tools = serializers.ListField(
        child=serializers.CharField(),
        allow_null=True,
        help_text="The types of the hosted tools that were left out of the prompt.",
    )

    class Meta:
        model = Request
        fields = [
            *("id", "label", "user", "key", "end_user", "model", "endpoint", "transport", "background", "status"),
            *("prompt_tokens", "completion_tokens", "cached_tokens", "counts_estimated"),
            *("created_at", "started_at", "first_token_at", "finished_at", "blanked_at"),
            *("abort_reason", "abort_via", "aborted_by", "abort_note", "error", "attempts", "weights"),
            *(
                "session",
                "reasoning_tokens",
                "omitted_tools",
                "omitted_fields",
                "accepted_prediction_tokens",
                "rejected_prediction_tokens",
            ),
            *("team", "cost", "batch", "custom_id", "conversation", "queue_position", "carried_at"),
        ]
        extra_kwargs = {name: {"help_text": text} for name, text in _MEANINGS.items()}


class RecordSerializer(SummarySerializer):
    input = serializers.JSONField(read_only=True)
    choices = serializers.ListField(read_only=True)
    events = EventSerializer(many=True)

    class Meta(SummarySerializer.Meta):
        fields = [*SummarySerializer.Meta.fields, "input", "choices", "events"]


class EngineSerializer(serializers.ModelSerializer):
    id = serializers.CharField(source="public_id")
    state = serializers.CharField(source="shown_state")
    weights = serializers.CharField(allow_null=True)

    class Meta:
        model = Process
        fields = [
            *("id", "model", "weights", "device", "state", "host", "pid"),
            *("sequences", "kv_tokens_used", "kv_tokens_total", "error"),
        ]


class AmountField(serializers.CharField):
    def to_representation(self, value: Any) -> str:
        return f"{value:f}"


class LimitsSerializer(serializers.ModelSerializer):
    models = serializers.ListField(child=serializers.CharField(), allow_null=True)
    budget_per_month = AmountField(allow_null=True)


class KeySerializer(LimitsSerializer):
    id = serializers.CharField(source="public_id")
    user = serializers.CharField(source="user.username")
    team = serializers.CharField(source="team.name", allow_null=True)
    made_by = serializers.ListField(child=serializers.CharField())

    class Meta:
        model = ApiKey
        fields = ["id", "name", "user", "created_at", "expires_at", "last_used_at", "revoked_at", *LIMITS]
        fields += ["team", "made_by"]


class TokenSerializer(serializers.Serializer):
    token = serializers.CharField()
    expires_at = serializers.DateTimeField()


class PauseSerializer(serializers.ModelSerializer):
    selector = serializers.DictField()
    at = serializers.DateTimeField(source="created_at")
    actor = serializers.CharField(source="by")

    class Meta:
        model = Pause
        fields = ["selector", "at", "actor", "note"]


class AuditSerializer(serializers.ModelSerializer):
    id = serializers.CharField(source="public_id")
    at = serializers.DateTimeField(source="created_at")
    key = serializers.CharField(source="key.public_id", allow_null=True)
    selector = serializers.DictField()
    result = serializers.DictField()

    class Meta:
        model = AuditEntry
        fields = ["id", "at", "action", "actor", "key", "via", "selector", "note", "result"]


class Summary(NamedTuple):
    pk: int
    created_at: datetime
    fields: dict[str, Any]  # as SummarySerializer describes them
    shows_texts: bool

    @property
    def size(self) -> int:
        """About how many bytes of memory the summary holds."""
        return 2000 + 4 * len(self.fields["abort_note"])


def summaries(requests: QuerySet[Request], caller: Caller) -> list[Summary]:
    columns, times = _summary_columns()
    if caller.can("view_request"):
        columns = columns | {"cached_tokens": F("cached_tokens") + F("hidden_cached_tokens")}
    found = []
    for pk, user, key, *values in requests.values_list("pk", "user", "key", *columns.values()):
        row = dict(zip(columns, values, strict=True))
        shows_texts = not row["blanked_at"] and caller.may_read(user, key)
        if row["cost"] is not None:
            row["cost"] = money.as_text(row["cost"])
        if not shows_texts:
            row["error"] = redacted_error(row["status"], row["error"])
        found.append(Summary(pk, row["created_at"], row, shows_texts))
        row.update({name: iso_time(row[name]) for name in times if row[name]})
    if queued := {each.pk: each.fields for each in found if each.fields["status"] == Request.Status.QUEUED}:
        positions = queue.positions(list(queued))
        for pk, fields in queued.items():
            fields["queue_position"] = positions.get(pk, 1)  # one that is missing has left the queue since it was read
    return found


def iso_time(at: datetime) -> str:
    return at.isoformat().replace("+00:00", "Z")


@cache
def _summary_columns() -> tuple[dict[str, Any], list[str]]:
    """Each field's column, and the names of those that are times."""
    fields = SummarySerializer().fields
    columns: dict[str, Any] = {name: "__".join(field.source_attrs) for name, field in fields.items()}
    columns["aborted_by"] = Coalesce("aborter__username", "aborted_by", output_field=AnyTextField())
    columns["queue_position"] = Value(None, IntegerField())
    return columns, [name for name, field in fields.items() if isinstance(field, serializers.DateTimeField)]
