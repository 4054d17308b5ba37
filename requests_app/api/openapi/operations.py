"""What each route takes and gives."""

from dataclasses import dataclass, field
from typing import Any

from requests_app.admission.bodies import ChatBody, CompletionBody, ResponseBody
from requests_app.api.control import filters, keys, serializers
from requests_app.api.control.aborts import AbortBody, NoteBody
from requests_app.api.control.pauses import PauseBody
from requests_app.api.openai import tokenizing
from requests_app.api.openapi.replies import (
    INTEGER,
    STOPPED,
    TEXT,
    Schema,
    having,
    many,
    maybe,
    named,
    page,
    results,
    word,
)

SERIALIZERS = [
    *(ChatBody, CompletionBody, serializers.SummarySerializer, serializers.RecordSerializer),
    *(
        serializers.EngineSerializer,
        serializers.KeySerializer,
        serializers.PauseSerializer,
        serializers.AuditSerializer,
    ),
]
PAGING = {"cursor": TEXT, "page_size": INTEGER | {"minimum": 1}}
EVENTS = ("text/event-stream",)
ONE_BODY = {"anyOf": [named("ChatBody"), named("CompletionBody")]}
REVOKED = {"allOf": [named("Key"), having(stopped=STOPPED)]}
HELLO = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 32}


@dataclass(frozen=True)
class Operation:
    name: str
    summary: str
    reply: Any = None  # a schema or a serializer, for JSON
    body: Any = None
    example: Any = None
    status: int = 200
    streams: tuple[str, ...] = ()  # its other media types
    filters: Any = None
    query: dict[str, Schema] = field(default_factory=dict)
    admits: bool = False


GENERATING = {
    "POST v1/chat/completions": Operation(
        "chat", "Complete a chat", named("ChatCompletion"), ChatBody, HELLO, streams=EVENTS, admits=True
    ),
    "POST v1/completions": Operation(
        "complete",
        "Complete a text",
        named("Completion"),
        CompletionBody,
        {"prompt": "Hi"},
        streams=EVENTS,
        admits=True,
    ),
    "POST v1/responses": Operation(
        "respond", "Create a response", named("Response"), ResponseBody, {"input": "Hi"}, streams=EVENTS, admits=True
    ),
    "GET v1/responses/{id}": Operation(
        "read_response",
        "Read a response, or resume its stream",
        named("Response"),
        streams=EVENTS,
        query={"stream": {"type": "boolean"}, "starting_after": INTEGER | {"minimum": 0}},
    ),
    "POST v1/responses/{id}/cancel": Operation("cancel_response", "Abort a response", named("Response"), NoteBody),
    "GET v1/models": Operation(
        "list_models", "List the models", having(object=word("list"), data=many(named("Model")))
    ),
    "GET v1/models/{name}": Operation("read_model", "Describe a model", named("Model")),
    "POST tokenize": Operation(
        "tokenize",
        "Tokenize a text or a chat",
        having(count=INTEGER, max_model_len=INTEGER, tokens=many(INTEGER)),
        tokenizing.TokenizeBody,
        {"prompt": "Hello"},
    ),
    "POST detokenize": Operation("detokenize", "Decode token ids", having(prompt=TEXT), tokenizing.DetokenizeBody),
    "GET tokenizer_info": Operation(
        "tokenizer_info",
        "Give the special tokens and the chat template",
        having(**dict.fromkeys(["bos_token", "eos_token", "pad_token", "chat_template"], maybe(TEXT))),
        query={"model": TEXT},
    ),
}
RECORD = {
    "GET api/requests/": Operation(
        "list_requests", "List requests", page(named("Summary")), filters=filters.RequestFilters, query=PAGING
    ),
    "POST api/requests/": Operation(
        "submit",
        "Run a body, or a list of them, in the background",
        {"anyOf": [named("Record"), results(named("Record"))]},
        {"application/json": {"anyOf": [ONE_BODY, many(ONE_BODY)]}},
        HELLO,
        status=202,
        admits=True,
    ),
    "GET api/requests/{id}/": Operation("read_request", "Read a request's record", named("Record")),
    "POST api/requests/{id}/abort/": Operation("abort_request", "Abort a request", named("Record"), NoteBody),
    "POST v1/abort_requests": Operation(
        "abort", "Abort by name or by selector", named("AbortReply"), AbortBody, {"stop_all": True, "dry_run": True}
    ),
    "GET api/requests/export.{kind}": Operation(
        "export", "Export requests", streams=("text/csv", "application/x-ndjson"), filters=filters.ExportFilters
    ),
    "GET api/usage/": Operation("usage", "Sum the usage", results(named("UsageRow")), filters=filters.UsageFilters),
    "POST api/tokens/": Operation(
        "create_token", "Make a browser token", serializers.TokenSerializer, keys.TokenBody, status=201
    ),
}
OPERATING = {
    "GET api/engines/": Operation("list_engines", "List the living engines", results(named("Engine"))),
    "GET api/pause/": Operation("list_pauses", "List the pauses in force", results(named("Pause"))),
    "POST api/pause/": Operation("pause", "Pause", results(named("Pause")), PauseBody, {"user": "NAME"}),
    "POST api/resume/": Operation("resume", "Lift a pause", results(named("Pause")), PauseBody, {"all": True}),
    "GET api/keys/": Operation("list_keys", "List keys", page(named("Key")), filters=filters.KeyFilters, query=PAGING),
    "POST api/keys/": Operation(
        "create_key", "Make a key", {"allOf": [named("Key"), having(key=TEXT)]}, keys.NewKeyBody, status=201
    ),
    "GET api/keys/{id}/": Operation("read_key", "Describe a key", named("Key")),
    "PATCH api/keys/{id}/": Operation(
        "change_key", "Change a key; null lifts a limit", named("Key"), keys.KeyChangeBody
    ),
    "DELETE api/keys/{id}/": Operation("delete_key", "Revoke a key", REVOKED),
    "POST api/keys/{id}/revoke/": Operation("revoke_key", "Revoke a key, and abort its work", REVOKED, keys.RevokeBody),
    "GET api/audit/": Operation(
        "audit", "Read the audit trail", page(named("Audit")), filters=filters.AuditFilters, query=PAGING
    ),
    "GET metrics": Operation("metrics", "Prometheus' metrics", streams=("text/plain", "application/openmetrics-text")),
}
TAGS = {"Generating": GENERATING, "The record": RECORD, "Operating": OPERATING}
