"""The replies that are built as plain data, in OpenAPI 3.0's dialect of JSON schema."""

from typing import Any

from requests_app.reporting.usage import GROUPS, SUMS

Schema = dict[str, Any]

TEXT: Schema = {"type": "string"}
INTEGER: Schema = {"type": "integer"}
NUMBER: Schema = {"type": "number"}
BOOLEAN: Schema = {"type": "boolean"}
OBJECT: Schema = {"type": "object"}


def named(name: str) -> Schema:
    return {"$ref": f"#/components/schemas/{name}"}


def having(optional: Schema | None = None, /, **required: Schema) -> Schema:
    return {"type": "object", "properties": required | (optional or {})} | (
        {"required": [*required]} if required else {}
    )


def many(item: Schema) -> Schema:
    return {"type": "array", "items": item}


def maybe(schema: Schema) -> Schema:
    return schema | {"nullable": True}


def word(text: str) -> Schema:
    return {"type": "string", "enum": [text]}


ERROR = having(message=TEXT, type=TEXT, param=maybe(TEXT), code=TEXT)
EVENT = having({"event": TEXT}, data=TEXT)
TOKEN = {"token": TEXT, "logprob": maybe(NUMBER), "bytes": many(INTEGER)}
CALL = having({"index": INTEGER}, id=TEXT, type=word("function"), function=having(name=TEXT, arguments=TEXT))
SAID = {"reasoning": TEXT, "tool_calls": many(named("ToolCall"))}
STOPPED = many(having(id=TEXT, completion_tokens=INTEGER))
RECORDED_CHOICE = having(
    SAID | {"logprobs": many(named("Logprob")), "token_ids": many(INTEGER), "cut_tool_call": TEXT},
    index=INTEGER,
    text=maybe(TEXT),
    completion_tokens=INTEGER,
    finish_reason=maybe(TEXT),
)


def _completion(kind: str, logprobs: Schema, **content: Schema) -> Schema:
    choice = having(
        {"token_ids": many(INTEGER)}, index=INTEGER, **content, logprobs=maybe(logprobs), finish_reason=TEXT
    )
    return having(id=TEXT, object=word(kind), created=INTEGER, model=TEXT, choices=many(choice), usage=named("Usage"))


COMPONENTS: dict[str, Schema] = {
    "Error": having(error=ERROR),
    "Usage": having(
        prompt_tokens=INTEGER,
        completion_tokens=INTEGER,
        total_tokens=INTEGER,
        prompt_tokens_details=having(cached_tokens=INTEGER),
    ),
    "ToolCall": CALL,
    "Logprob": having(**TOKEN, top_logprobs=many(having(**TOKEN))),
    "ChatCompletion": _completion(
        "chat.completion",
        having(content=many(named("Logprob"))),
        message=having(SAID | {"reasoning_content": TEXT}, role=word("assistant"), content=maybe(TEXT)),
    ),
    "Completion": _completion(
        "text_completion",
        having(
            tokens=many(TEXT),
            token_logprobs=many(maybe(NUMBER)),
            top_logprobs=many(maybe(OBJECT | {"additionalProperties": NUMBER})),
            text_offset=many(INTEGER),
        ),
        text=TEXT,
    ),
    "Response": having(
        id=TEXT,
        object=word("response"),
        created_at=INTEGER,
        model=TEXT,
        status=TEXT,
        background=BOOLEAN,
        output=many(
            having(
                {"content": many(having(type=TEXT, text=TEXT))} | dict.fromkeys(["call_id", "name", "arguments"], TEXT),
                id=TEXT,
                type=TEXT,
                status=TEXT,
            )
        ),
        error=maybe(having(code=TEXT, message=TEXT)),
        incomplete_details=maybe(having(reason=TEXT)),
        usage=maybe(having(input_tokens=INTEGER, output_tokens=INTEGER, total_tokens=INTEGER)),
    ),
    "Model": having(id=TEXT, object=word("model"), created=INTEGER, owned_by=TEXT, max_model_len=INTEGER),
    "AbortReply": having(
        request_id=TEXT,
        status=word("success"),
        error_message=maybe(TEXT),
        result=having(
            aborted=many(having(request_id=TEXT, output_token_count=INTEGER)),
            not_found=many(TEXT),
            already_finished=many(having(request_id=TEXT, status=TEXT)),
        ),
    ),
    "UsageRow": having(dict.fromkeys(GROUPS, maybe(TEXT)), **dict.fromkeys(SUMS, INTEGER)),
    "Health": having({"detail": TEXT}, status=TEXT),
}


def results(item: Schema) -> Schema:
    return having(results=many(item))


def page(item: Schema) -> Schema:
    return having(next=maybe(TEXT), previous=maybe(TEXT), results=many(item))
