"""Puts the document together with drf-spectacular, from the serializers and filters that the routes really use."""

import threading
from collections.abc import Iterator
from copy import deepcopy
from functools import cache
from importlib.metadata import version
from typing import Any

from django.urls import path
from drf_spectacular.extensions import OpenApiSerializerExtension, OpenApiSerializerFieldExtension
from drf_spectacular.generators import SchemaGenerator
from drf_spectacular.openapi import AutoSchema
from drf_spectacular.settings import patched_settings
from drf_spectacular.utils import OpenApiExample, OpenApiParameter, OpenApiResponse, extend_schema
from rest_framework.parsers import JSONParser
from rest_framework.views import APIView

from requests_app.admission.fields import StrictField, StrictSerializer
from requests_app.api.control.serializers import RecordSerializer
from requests_app.api.openapi.operations import EVENTS, SERIALIZERS, TAGS, Operation
from requests_app.api.openapi.replies import COMPONENTS, EVENT, RECORDED_CHOICE, TEXT, many, named
from requests_app.core import limits
from requests_app.core.errors import CODES

HEADERS = {"X-Request-Id": "The request's label.", "Idempotency-Key": "A repeat joins the earlier request."}
IN_PATHS = {"id": TEXT, "name": TEXT, "kind": {"type": "string", "enum": ["csv", "jsonl"]}}
DESCRIPTION = (
    "OpenAI's API, with a record of every request. Send `Authorization: Bearer KEY`. Tolerate new fields, states and "
    "codes. Streams are server-sent events. The websocket, `/ws/v1/generate`, is described in the manual."
)

_building = threading.Lock()  # the library's settings are global


class _Field(OpenApiSerializerFieldExtension):
    target_class, match_subclasses = StrictField, True

    def map_serializer_field(self, auto_schema: Any, direction: Any) -> Any:
        field = self.target
        schema = deepcopy(field.json_schema)
        if field.required or field.field_name in field.parent.refuses_null:
            return schema
        if "anyOf" in schema:  # in OpenAPI 3.0 only a schema with a type can be nullable
            return {"anyOf": [*schema["anyOf"], {"type": "string", "nullable": True, "enum": [None]}]}
        return schema | {"nullable": True}


class _Body(OpenApiSerializerExtension):
    target_class, match_subclasses = StrictSerializer, True

    def map_serializer(self, auto_schema: Any, direction: Any) -> Any:
        schema = auto_schema._map_serializer(self.target, direction, bypass_extensions=True)
        return schema | ({"additionalProperties": False} if self.target.refuses_unknown_fields else {})


class _Record(OpenApiSerializerExtension):
    target_class = RecordSerializer

    def map_serializer(self, auto_schema: Any, direction: Any) -> Any:
        schema = auto_schema._map_serializer(self.target, direction, bypass_extensions=True)
        schema["properties"] |= {"choices": many(RECORDED_CHOICE), "input": {"description": "The body as it was sent."}}
        return schema


class _RouteSchema(AutoSchema):
    def get_operation(self, path: str, path_regex: str, path_prefix: str, method: str, registry: Any) -> Any:
        operation = super().get_operation(path, path_regex, path_prefix, method, registry)
        for serializer in SERIALIZERS:  # those that other schemas only name
            self.resolve_serializer(serializer(), "request" if issubclass(serializer, StrictSerializer) else "response")
        return operation


def document() -> dict[str, Any]:
    with _building:
        return _build()


@cache
def _build() -> dict[str, Any]:
    health = {"description": "Its state.", "content": {"application/json": {"schema": named("Health")}}}
    checks = {
        "/health": ("ready", "Whether calls can be served", "200 503"),
        "/health/live": ("live", "Liveness", "200"),
    }
    settings = {
        "TITLE": "Reins",
        "DESCRIPTION": DESCRIPTION,
        "VERSION": version("django-reins"),
        "SORT_OPERATIONS": False,
        "COMPONENT_SPLIT_PATCH": False,
        "POSTPROCESSING_HOOKS": ["drf_spectacular.hooks.postprocess_schema_enum_id_removal"],
        "ENUM_GENERATE_CHOICE_DESCRIPTION": False,
        "TAGS": [{"name": name} for name in TAGS],
        "APPEND_COMPONENTS": {"schemas": COMPONENTS, "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}},
        "APPEND_PATHS": {
            route: {
                "get": {"operationId": name, "summary": summary, "tags": ["Operating"], "security": []}
                | {"responses": dict.fromkeys(statuses.split(), health)}
            }
            for route, (name, summary, statuses) in checks.items()
        },
    }
    patterns = [_pattern(tag, *each) for tag, operations in TAGS.items() for each in operations.items()]
    with patched_settings(settings):
        return SchemaGenerator(patterns=patterns).get_schema(public=True)


def _pattern(tag: str, route: str, operation: Operation) -> Any:
    """A stand-in view, so that the real ones carry no annotations, and a web process starts without this library."""
    method, address = route.split()
    responses: dict[Any, Any] = {(operation.status, m): EVENT if m in EVENTS else TEXT for m in operation.streams}
    if operation.reply:
        responses = {(operation.status, "application/json"): operation.reply} | responses
    for status in sorted({status for status, _ in CODES.values()}):
        codes = ", ".join(f"`{code}`" for code, (own, _) in CODES.items() if own == status)
        if operation.admits or status not in (422, 429, 502):
            responses[status] = OpenApiResponse(named("Error"), codes)
    describe = extend_schema(
        operation_id=operation.name,
        summary=operation.summary,
        description="",
        tags=[tag],
        auth=[{"key": []}],  # type: ignore[list-item]
        parameters=list(_parameters(address, operation)),
        request=operation.body,
        responses=responses,
        examples=[OpenApiExample("Example", operation.example, request_only=True)] if operation.example else [],
    )
    handler: Any = lambda *given: None  # noqa: E731
    handler.schema = _RouteSchema
    members = {"schema": _RouteSchema(), "parser_classes": [JSONParser], method.lower(): describe(handler)}
    view: Any = type(operation.name, (APIView,), members)
    return path(address.replace("{", "<").replace("}", ">"), view.as_view())


def _parameters(address: str, operation: Operation) -> Iterator[OpenApiParameter]:
    yield from (OpenApiParameter(name, IN_PATHS[name], "path") for name in IN_PATHS if f"{{{name}}}" in address)
    yield from (OpenApiParameter(name, schema) for name, schema in operation.query.items())
    for name, each in operation.filters.base_filters.items() if operation.filters else ():
        choices = {"enum": [str(value) for value, _ in each.extra["choices"]]} if "choices" in each.extra else {}
        hint = {"format": "date-time"} if name.startswith("created_") else {"minLength": 1}
        yield OpenApiParameter(name, TEXT | (choices or hint), description=each.extra.get("help_text", ""))
    for name, meaning in HEADERS.items() if operation.admits else ():
        yield OpenApiParameter(name, TEXT | {"maxLength": limits.NAME_LENGTH}, "header", description=meaning)
