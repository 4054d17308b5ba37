"""Builds the document with drf-spectacular, from the routes' own views, body models, serializers and filters."""

import threading
from collections.abc import Iterator, Mapping
from importlib.metadata import version
from typing import Any

from django.conf import settings
from django.urls import path
from drf_spectacular.extensions import OpenApiSerializerExtension
from drf_spectacular.generators import SchemaGenerator
from drf_spectacular.openapi import AutoSchema
from drf_spectacular.settings import patched_settings
from drf_spectacular.utils import OpenApiExample, OpenApiParameter, OpenApiResponse, extend_schema
from pydantic.json_schema import GenerateJsonSchema
from rest_framework.parsers import JSONParser
from rest_framework.views import APIView

from requests_app.api.aborts import NoteBody
from requests_app.api.control import serializers, teams, webhooks
from requests_app.api.schemas import COMPONENTS, EVENT, EVENTS, RECORDED_CHOICE, TEXT, Schema, array, named, operation
from requests_app.api.validation import Body
from requests_app.core import limits
from requests_app.core.errors import CODES

Routes = Mapping[str, Mapping[str, Any]]  # the views, by tag and path

# The serializers that schemas refer to by name.
SERIALIZERS = [
    getattr(serializers, f"{name}Serializer") for name in ("Summary", "Record", "Engine", "Key", "Pause", "Audit")
] + [teams.TeamSerializer, teams.PriceSerializer, webhooks.WebhookSerializer, webhooks.DeliverySerializer]
HEADERS = {
    "X-Request-Id": "The request's label.",
    "X-Session-Id": "The request's session.",
    "Idempotency-Key": "A repeat joins the earlier request.",
}
IN_PATHS = {"id": TEXT, "item_id": TEXT, "name": TEXT, "kind": {"type": "string", "enum": ["csv", "jsonl"]}}
DESCRIPTION = (
    "OpenAI's, Anthropic's and Ollama's APIs, with a record of every request. Send `Authorization: Bearer KEY`. "
    "Tolerate new fields, states and codes. Streams are server-sent events, and Ollama's are lines of JSON. The "
    "websocket, `/ws/v1/generate`, is described in the manual."
)

_building = threading.Lock()  # the library's settings are global


class _BodySchema(GenerateJsonSchema):
    """Leaves out titles, defaults and nulls. `_body_schema` adds the nulls in OpenAPI 3.0's way."""

    def nullable_schema(self, schema: Any) -> Schema:
        return self.generate_inner(schema["schema"])

    default_schema = nullable_schema

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


class _Record(OpenApiSerializerExtension):
    target_class = serializers.RecordSerializer

    def map_serializer(self, auto_schema: Any, direction: Any) -> Any:
        schema = auto_schema._map_serializer(self.target, direction, bypass_extensions=True)
        schema["properties"] |= {
            "choices": array(RECORDED_CHOICE),
            "input": {"description": "The body as it was sent."},
        }
        return schema


class _RouteSchema(AutoSchema):
    def get_operation(self, path: str, path_regex: str, path_prefix: str, method: str, registry: Any) -> Any:
        described = super().get_operation(path, path_regex, path_prefix, method, registry)
        for serializer in SERIALIZERS:
            self.resolve_serializer(serializer(), "response")
        return described


def document(routes: Routes) -> dict[str, Any]:
    operations = [
        (tag, address, method, getattr(getattr(view, method), "operation", None) or view.operation)
        for tag, views in routes.items()
        for address, view in views.items()
        for method in ("get", "post", "patch", "delete")
        if hasattr(view, method)
    ]
    bodies = {each.body.__name__: _body_schema(each.body) for *_, each in operations if isinstance(each.body, type)}
    health = {"description": "Its state.", "content": {"application/json": {"schema": named("Health")}}}
    checks = {
        "/health": ("ready", "Whether calls can be served", "200 503"),
        "/health/live": ("live", "Liveness", "200"),
    }
    options = {
        "TITLE": "Reins",
        "DESCRIPTION": DESCRIPTION,
        "VERSION": version("django-reins"),
        "SERVERS": [{"url": settings.REINS_PATH_PREFIX}] if settings.REINS_PATH_PREFIX else [],
        "SORT_OPERATIONS": False,
        "COMPONENT_SPLIT_PATCH": False,
        "POSTPROCESSING_HOOKS": ["drf_spectacular.hooks.postprocess_schema_enum_id_removal"],
        "ENUM_GENERATE_CHOICE_DESCRIPTION": False,
        "TAGS": [{"name": name} for name in routes],
        "APPEND_COMPONENTS": {
            "schemas": COMPONENTS | bodies,
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
        "APPEND_PATHS": {
            route: {
                "get": {"operationId": name, "summary": summary, "tags": ["Operating"], "security": []}
                | {"responses": dict.fromkeys(statuses.split(), health)}
            }
            for route, (name, summary, statuses) in checks.items()
        },
    }
    with _building, patched_settings(options):
        return SchemaGenerator(patterns=[_pattern(*each) for each in operations]).get_schema(public=True)


def _body_schema(body: type[Body]) -> Schema:
    schema = body.model_json_schema(schema_generator=_BodySchema)
    for name, field in schema["properties"].items():
        if name in (*schema.get("required", ()), *body.refuses_null):
            continue
        if "anyOf" in field:  # in OpenAPI 3.0, only a schema that has a type can be nullable
            schema["properties"][name] = {"anyOf": [*field["anyOf"], TEXT | {"nullable": True, "enum": [None]}]}
        else:
            schema["properties"][name] = field | {"nullable": True}
    return schema | ({"additionalProperties": False} if body.refuses_unknown_fields else {})


def _pattern(tag: str, address: str, method: str, operation: operation) -> Any:
    """Makes a stand-in view with drf-spectacular's annotations, so that a web process starts without that library."""
    body = named(operation.body.__name__) if isinstance(operation.body, type) else operation.body
    # Without one, the viewer makes up a body that has every field, and most routes refuse that.
    example = {"note": "Why, for the audit trail"} if operation.body is NoteBody else operation.example
    responses: dict[Any, Any] = {(operation.status, m): EVENT if m in EVENTS else TEXT for m in operation.streams}
    if operation.reply:
        responses = {(operation.status, "application/json"): operation.reply} | responses
    for status in sorted({status for status, _ in CODES.values()}):
        codes = ", ".join(f"`{code}`" for code, (own, _) in CODES.items() if own == status)
        if operation.admits or status not in (422, 502):
            responses[status] = OpenApiResponse(named(operation.error), codes)
    describe = extend_schema(
        operation_id=operation.name,
        summary=operation.summary,
        description="",
        tags=[tag],
        auth=[{"key": []}],  # type: ignore[list-item]
        parameters=list(_parameters(address, operation)),
        request=body and {operation.body_type: body},
        responses=responses,
        examples=[OpenApiExample("Example", example, request_only=True)] if example else [],
    )
    handler: Any = lambda *given: None  # noqa: E731
    handler.schema = _RouteSchema
    members = {"schema": _RouteSchema(), "parser_classes": [JSONParser], method: describe(handler)}
    view: Any = type(operation.name, (APIView,), members)
    return path(address.replace("{", "<").replace("}", ">"), view.as_view())


def _parameters(address: str, operation: operation) -> Iterator[OpenApiParameter]:
    yield from (OpenApiParameter(name, IN_PATHS[name], "path") for name in IN_PATHS if f"{{{name}}}" in address)
    yield from (OpenApiParameter(name, schema) for name, schema in operation.query.items())
    for name, each in operation.filters.base_filters.items() if operation.filters else ():
        choices = {"enum": [str(value) for value, _ in each.extra["choices"]]} if "choices" in each.extra else {}
        hint = {"format": "date-time"} if name.endswith(("_after", "_before")) else {"minLength": 1}
        yield OpenApiParameter(name, TEXT | (choices or hint), description=each.extra.get("help_text", ""))
    for name, meaning in HEADERS.items() if operation.admits else ():
        yield OpenApiParameter(name, TEXT | {"maxLength": limits.NAME_LENGTH}, "header", description=meaning)
