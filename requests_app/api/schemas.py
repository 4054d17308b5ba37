"""What a view uses to describe itself: `operation`, and the schemas of replies in OpenAPI 3.0's dialect."""

from dataclasses import dataclass, field
from typing import Any, TypeVar

from requests_app.reporting.usage import GROUPS, SUMS

Schema = dict[str, Any]

TEXT: Schema = {"type": "string"}
INTEGER: Schema = {"type": "integer"}
NUMBER: Schema = {"type": "number"}
BOOLEAN: Schema = {"type": "boolean"}
OBJECT: Schema = {"type": "object"}


PAGING = {"cursor": TEXT, "page_size": INTEGER | {"minimum": 1}}
EVENTS = ("text/event-stream",)
HELLO = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 32}

Described = TypeVar("Described")


@dataclass(frozen=True)
class operation:
    """A decorator that describes a handler in the OpenAPI document. On a class, it describes the inherited handler."""

    name: str
    summary: str
    reply: Any = None  # the schema or the serializer of a JSON reply
    body: Any = None  # a schema, or the pydantic model that the handler reads
    example: Any = None
    status: int = 200
    streams: tuple[str, ...] = ()  # the reply's other media types
    body_type: str = "application/json"
    filters: Any = None
    query: dict[str, Schema] = field(default_factory=dict)  # the parameters that are not filters
    error: str = "Error"  # the name of the schema of its errors
    admits: bool = False  # it creates requests, so it takes their headers and can give their errors

    def __call__(self, described: Described) -> Described:
        described.operation = self  # type: ignore[attr-defined]
        return described


def named(name: str) -> Schema:
    return {"$ref": f"#/components/schemas/{name}"}


def obj(optional: Schema | None = None, /, **required: Schema) -> Schema:
    return {"type": "object", "properties": required | (optional or {})} | (
        {"required": [*required]} if required else {}
    )


def array(item: Schema) -> Schema:
    return {"type": "array", "items": item}


def nullable(schema: Schema) -> Schema:
    return schema | {"nullable": True}


def literal(text: str) -> Schema:
    return {"type": "string", "enum": [text]}


ERROR = obj(message=TEXT, type=TEXT, param=nullable(TEXT), code=TEXT)
EVENT = obj({"event": TEXT}, data=TEXT)
TOKEN = {"token": TEXT, "logprob": nullable(NUMBER), "bytes": array(INTEGER)}
FUNCTION = obj(name=TEXT, arguments=TEXT)
CALL = obj({"index": INTEGER, "function": FUNCTION, "custom": obj(name=TEXT, input=TEXT)}, id=TEXT, type=TEXT)
BESIDE_TEXT = {"reasoning": TEXT, "tool_calls": array(named("ToolCall"))}
STOPPED = array(obj(id=TEXT, completion_tokens=INTEGER))
RANKING = OBJECT | {"additionalProperties": obj(logprob=NUMBER, rank=INTEGER, decoded_token=TEXT)}
OF_PROMPT = {"prompt_token_ids": array(INTEGER), "prompt_logprobs": nullable(array(nullable(RANKING)))}
TOKEN_BY_ID = {"token": TEXT, "token_id": nullable(INTEGER), "logprob": NUMBER, "rank": nullable(INTEGER)}
WEIGHT_VERSIONS = array(obj(version=TEXT, start=INTEGER, end=INTEGER))
RECORDED_CHOICE = obj(
    BESIDE_TEXT
    | {"logprobs": array(named("Logprob")), "token_ids": array(INTEGER), "cut_tool_call": TEXT}
    | {"refusal": TEXT, "extra": {"type": "object"}, "prompt_logprobs": array(nullable(RANKING))},
    index=INTEGER,
    text=nullable(TEXT),
    completion_tokens=INTEGER,
    weight_versions=WEIGHT_VERSIONS,
    finish_reason=nullable(TEXT),
)


def _completion(kind: str, logprobs: Schema, **content: Schema) -> Schema:
    in_choice, in_reply = (OF_PROMPT, {}) if "text" in content else ({}, OF_PROMPT)
    choice = obj(
        {"token_ids": array(INTEGER), "weight_versions": WEIGHT_VERSIONS} | in_choice,
        index=INTEGER,
        **content,
        logprobs=nullable(logprobs),
        finish_reason=TEXT,
    )
    head = {"id": TEXT, "object": literal(kind), "created": INTEGER, "model": TEXT}
    return obj(
        in_reply | {"abort_reason": TEXT},
        **head,
        system_fingerprint=nullable(TEXT),
        choices=array(choice),
        usage=named("Usage"),
    )


COMPONENTS: dict[str, Schema] = {
    "Error": obj(error=ERROR),
    "OllamaError": obj(error=TEXT, code=TEXT, param=nullable(TEXT)),
    "Usage": obj(
        prompt_tokens=INTEGER,
        completion_tokens=INTEGER,
        total_tokens=INTEGER,
        prompt_tokens_details=obj(cached_tokens=INTEGER),
        completion_tokens_details=obj(
            reasoning_tokens=INTEGER, accepted_prediction_tokens=INTEGER, rejected_prediction_tokens=INTEGER
        ),
    ),
    "ToolCall": CALL,
    "Logprob": obj(**TOKEN, top_logprobs=array(obj(**TOKEN))),
    "ChatCompletion": _completion(
        "chat.completion",
        obj(content=array(named("Logprob"))),
        message=obj(
            BESIDE_TEXT | {"reasoning_content": TEXT, "function_call": FUNCTION, "refusal": nullable(TEXT)},
            role=literal("assistant"),
            content=nullable(TEXT),
        ),
    ),
    "Completion": _completion(
        "text_completion",
        obj(
            tokens=array(TEXT),
            token_logprobs=array(nullable(NUMBER)),
            top_logprobs=array(nullable(OBJECT | {"additionalProperties": NUMBER})),
            text_offset=array(INTEGER),
        ),
        text=TEXT,
    ),
    "TokenCompletion": _completion(
        "token_completion", obj(content=array(obj(**TOKEN_BY_ID, top_logprobs=array(obj(**TOKEN_BY_ID)))))
    ),
    "Response": obj(
        id=TEXT,
        object=literal("response"),
        created_at=INTEGER,
        model=TEXT,
        status=TEXT,
        background=BOOLEAN,
        output=array(
            obj(
                {"content": array(obj({"text": TEXT, "refusal": TEXT}, type=TEXT))}
                | dict.fromkeys(["call_id", "name", "namespace", "input", "encrypted_content"], TEXT)
                | {"arguments": {"anyOf": [TEXT, OBJECT]}},
                id=TEXT,
                type=TEXT,
                status=TEXT,
            )
        ),
        error=nullable(obj(code=TEXT, message=TEXT)),
        incomplete_details=nullable(obj(reason=TEXT)),
        usage=nullable(obj(input_tokens=INTEGER, output_tokens=INTEGER, total_tokens=INTEGER)),
    ),
    "Message": obj(
        id=TEXT,
        type=literal("message"),
        role=literal("assistant"),
        model=TEXT,
        content=array(
            obj(
                dict.fromkeys(["text", "thinking", "signature", "data", "id", "name"], TEXT)
                | {"input": OBJECT, "citations": array(OBJECT)},
                type=TEXT,
            )
        ),
        stop_reason=nullable(TEXT),
        stop_sequence=nullable(TEXT),
        usage=obj(input_tokens=INTEGER, output_tokens=INTEGER, cache_read_input_tokens=INTEGER),
    ),
    "Model": obj(
        {"error": TEXT, "parent": TEXT},
        id=TEXT,
        object=literal("model"),
        created=INTEGER,
        owned_by=TEXT,
        max_model_len=nullable(INTEGER),
        root=TEXT,
        state=TEXT,
        tasks=array(TEXT),
    ),
    "Embeddings": obj(
        id=TEXT,
        object=literal("list"),
        model=TEXT,
        data=array(obj(object=literal("embedding"), index=INTEGER, embedding={"anyOf": [array(NUMBER), TEXT]})),
        usage=obj(prompt_tokens=INTEGER, total_tokens=INTEGER),
    ),
    "Ranking": obj(
        id=TEXT,
        model=TEXT,
        results=array(obj({"document": obj(text=TEXT)}, index=INTEGER, relevance_score=NUMBER)),
        usage=obj(total_tokens=INTEGER),
    ),
    "TeiRanking": array(obj({"text": TEXT}, index=INTEGER, score=NUMBER)),
    "AbortReply": obj(
        request_id=TEXT,
        status=literal("success"),
        error_message=nullable(TEXT),
        result=obj(
            {
                "unknown": obj(dict.fromkeys(["user", "key", "team", "batch", "model"], TEXT)),
                "cancelled_batches": array(TEXT),
            },
            aborted=array(obj(request_id=TEXT, output_token_count=INTEGER)),
            not_found=array(TEXT),
            already_finished=array(obj(request_id=TEXT, status=TEXT)),
        ),
    ),
    "UsageRow": obj(dict.fromkeys(GROUPS, nullable(TEXT)), **dict.fromkeys(SUMS, INTEGER), cost=TEXT),
    "Health": obj({"detail": TEXT, "models": OBJECT | {"additionalProperties": TEXT}}, status=TEXT),
}


def results(item: Schema) -> Schema:
    return obj(results=array(item))


def page(item: Schema) -> Schema:
    return obj(next=nullable(TEXT), previous=nullable(TEXT), results=array(item))
