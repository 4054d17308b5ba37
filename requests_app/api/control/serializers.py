"""The JSON of the control API. A serializer of requests needs the `caller` in its context, to hide others' texts."""

from datetime import datetime
from typing import Any

from django.db.models import QuerySet
from rest_framework import serializers

from requests_app.api.openai import shapes
from requests_app.auth.callers import Caller
from requests_app.core import database
from requests_app.lifecycle import outputs
from requests_app.lifecycle.outputs import OutputDelta
from requests_app.models import ApiKey, AuditEntry, Choice, Event, Pause, Process, Request
from requests_app.models.keys import QUOTAS


class EventSerializer(serializers.ModelSerializer):
    class Meta:
        model = Event
        fields = ["at", "kind", "cause"]
        extra_kwargs = {"cause": {"required": False}}

    def to_representation(self, event: Event) -> dict[str, Any]:
        return {name: value for name, value in super().to_representation(event).items() if value is not None}


class SummarySerializer(serializers.ModelSerializer):
    """A request without its texts."""

    id = serializers.CharField(source="public_id")
    user = serializers.CharField(source="user.username")
    key = serializers.CharField(source="key.public_id", allow_null=True)
    error = serializers.DictField(allow_null=True)

    class Meta:
        model = Request
        fields = [
            *("id", "label", "user", "key", "end_user", "model", "endpoint", "transport", "background", "status"),
            *("prompt_tokens", "completion_tokens", "cached_tokens", "counts_estimated"),
            *("created_at", "started_at", "first_token_at", "finished_at", "blanked_at"),
            *("abort_reason", "abort_via", "aborted_by", "abort_note", "error", "attempts"),
        ]

    def to_representation(self, request: Request) -> dict[str, Any]:
        return _redacted(super().to_representation(request), request.user_id, self.context["caller"])


class RecordSerializer(SummarySerializer):
    input = serializers.SerializerMethodField()
    choices = serializers.SerializerMethodField()
    events = EventSerializer(many=True)

    class Meta(SummarySerializer.Meta):
        fields = [*SummarySerializer.Meta.fields, "input", "choices", "events"]

    def get_input(self, request: Request) -> dict[str, Any] | None:
        return request.body.input if self._shows_texts(request) else None

    def get_choices(self, request: Request) -> list[dict[str, Any]]:
        return [_choice(request, *each) for each in outputs.read_choices(request, self._shows_texts(request))]

    def _shows_texts(self, request: Request) -> bool:
        return not request.blanked_at and self.context["caller"].may_read(request.user_id)


class EngineSerializer(serializers.ModelSerializer):
    id = serializers.CharField(source="public_id")
    state = serializers.CharField(source="shown_state")
    weights = serializers.CharField(source="shown_weights", allow_null=True)

    class Meta:
        model = Process
        fields = [
            *("id", "model", "weights", "device", "state", "host", "pid"),
            *("sequences", "kv_tokens_used", "kv_tokens_total"),
        ]


class KeySerializer(serializers.ModelSerializer):
    id = serializers.CharField(source="public_id")
    user = serializers.CharField(source="user.username")

    class Meta:
        model = ApiKey
        fields = ["id", "name", "user", "created_at", "expires_at", "last_used_at", "revoked_at", *QUOTAS]


class TokenSerializer(serializers.Serializer):
    token = serializers.CharField()
    expires_at = serializers.DateTimeField()


class PauseSerializer(serializers.ModelSerializer):
    selector = serializers.DictField()
    at = serializers.DateTimeField(source="created_at")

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


def records(requests: QuerySet[Request], caller: Caller) -> Any:
    whole = requests.select_related("user", "key", "body").defer("body__prompts", "body__params", "body__conversation")
    with database.read_snapshot():
        return RecordSerializer(whole.prefetch_related("events", "choices"), many=True, context={"caller": caller}).data


def summaries(requests: QuerySet[Request], caller: Caller) -> dict[tuple[datetime, int], dict[str, Any]]:
    """SummarySerializer's output by `created_at` and primary key, four times as fast: an export may have millions."""
    fields = SummarySerializer().fields
    times = [name for name, field in fields.items() if isinstance(field, serializers.DateTimeField)]
    found = {}
    for pk, owner, *values in requests.values_list("pk", "user", *("__".join(f.source_attrs) for f in fields.values())):
        row = dict(zip(fields, values, strict=True))
        found[row["created_at"], pk] = _redacted(row, owner, caller)
        row.update({name: row[name].isoformat().replace("+00:00", "Z") for name in times if row[name]})
    return found


def _choice(request: Request, choice: Choice, output: OutputDelta | None) -> dict[str, Any]:
    shown = {"index": choice.index, "text": output and output.text, "completion_tokens": choice.completion_tokens}
    if output:
        shown |= shapes.extras(output, request.public_id, choice.index)
        shown |= {"cut_tool_call": output.call_text} if output.call_text else {}
    return shown | {"finish_reason": choice.finish_reason}


def _redacted(summary: dict[str, Any], owner: int, caller: Caller) -> dict[str, Any]:
    if summary["status"] == Request.Status.REJECTED and not caller.may_read(owner):
        summary["error"] = Request.redact_error(summary["error"])
    return summary
