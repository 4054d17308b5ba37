"""The public form of requests and engines."""

from typing import Any

from rest_framework import serializers

from requests_app import outputs
from requests_app.models import Event, Process, Request


class EventSerializer(serializers.ModelSerializer):
    class Meta:
        model = Event
        fields = ["at", "kind"]


class SummarySerializer(serializers.ModelSerializer):
    """A request without its texts."""

    id = serializers.CharField(source="public_id")
    user = serializers.CharField(source="user.username")
    key = serializers.CharField(source="key.public_id", allow_null=True)
    error = serializers.JSONField()

    class Meta:
        model = Request
        fields = [
            *("id", "label", "user", "key", "end_user", "model", "endpoint", "transport", "background", "status"),
            *("prompt_tokens", "completion_tokens", "created_at", "started_at", "first_token_at", "finished_at"),
            *("abort_reason", "abort_via", "aborted_by", "abort_note", "error", "attempts"),
        ]


class RecordSerializer(SummarySerializer):
    input = serializers.JSONField(source="body.input")
    choices = serializers.SerializerMethodField()
    events = EventSerializer(many=True)

    class Meta(SummarySerializer.Meta):
        fields = [*SummarySerializer.Meta.fields, "input", "choices", "events"]

    def get_choices(self, request: Request) -> list[dict[str, Any]]:
        return [
            {"index": c.index, "text": text, "completion_tokens": c.completion_tokens, "finish_reason": c.finish_reason}
            for c, text in outputs.with_texts(request)
        ]


class EngineSerializer(serializers.ModelSerializer):
    id = serializers.CharField(source="public_id")

    class Meta:
        model = Process
        fields = ["id", "model", "device", "state", "host", "pid", "sequences", "kv_tokens_used", "kv_tokens_total"]
