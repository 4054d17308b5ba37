"""The bodies of calls to embed and to rerank."""

from typing import Annotated, Any, Literal

from pydantic import Field, PlainValidator

from inference.interface.card import EMBED, RERANK
from requests_app.admission.requests import PoolingRequest, RequestContext
from requests_app.api.openai.bodies import OpenAIBody
from requests_app.api.validation import INT32, Body, ShortText
from requests_app.core import limits
from requests_app.core.errors import ApiError, invalid, quoted

INPUT_TYPES = {"search_query": "query", "search_document": "document", "passage": "document"}


def require_some(sent: Any, kind: str) -> None:
    if not isinstance(sent, list) or not sent:
        raise ValueError(f"must be {kind}, not {quoted(sent)}")
    if len(sent) > limits.INPUTS:
        raise ValueError(f"may have at most {limits.INPUTS} items, and has {len(sent)}")


def _is_ids(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(type(token) is int for token in value)


def _read_input(sent: Any) -> list[Any]:
    inputs = [sent] if isinstance(sent, str) or _is_ids(sent) else sent
    require_some(inputs, "a string, or a list of at least one")
    are_ids = _is_ids(inputs[0])
    for index, item in enumerate(inputs):
        if not (_is_ids(item) if are_ids else isinstance(item, str)):
            raise invalid(f"input[{index}]", f"must be {'token ids' if are_ids else 'a string'}, not {quoted(item)}")
    return inputs


def _read_documents(sent: Any, param: str = "documents") -> list[str]:
    require_some(sent, "a list of at least one document")
    texts: list[Any] = [item.get("text") if isinstance(item, dict) else item for item in sent]
    for index, text in enumerate(texts):
        if not isinstance(text, str):
            raise invalid(f"{param}[{index}]", f"must be a string, or have one as `text`, not {quoted(sent[index])}")
    return texts


class PoolingBody(OpenAIBody):
    harmless = {"stream": [False], "background": [False], "truncation_side": [], "truncation_direction": []}

    model: ShortText = ""
    request_id: ShortText = ""
    user: ShortText = ""
    timeout: float | None = Field(None, ge=0.001, le=limits.TIMEOUT_SECONDS)
    priority: int | None = Field(None, ge=-INT32, le=INT32)
    truncate: bool = False
    truncate_prompt_tokens: int | None = Field(None, ge=-1, le=INT32, description="-1 is the model's own limit.")

    def request(self, context: RequestContext, task: str, truncates: bool = False, **parts: Any) -> PoolingRequest:
        if (most := self.truncate_prompt_tokens) == 0:
            raise invalid("truncate_prompt_tokens", "must be at least 1, or -1 for the model's own limit")
        parts |= {"truncates": truncates or self.truncate or bool(most), "most_tokens": None if most == -1 else most}
        parts |= {"priority": self.priority, "timeout": self.timeout, "understood": self.understood()}
        return PoolingRequest(context, task, **parts)


class EmbeddingOptions(Body):
    """The fields that shape a reply. They can be read alone, as a retry gets its reply even if the rest is refused."""

    input: Annotated[Any, PlainValidator(_read_input, str | list[int] | list[str] | list[list[int]])]
    encoding_format: Literal["float", "base64"] = "float"


class EmbeddingBody(EmbeddingOptions, PoolingBody):
    harmless = PoolingBody.harmless | {
        **{name: [] for name in ("messages", "normalize", "use_activation", "task", "instruction", "output_dimension")},
        **{"add_special_tokens": [True], "embed_dtype": ["float32"], "endianness": ["native", "little"]},
    }

    dimensions: int | None = Field(
        None,
        ge=1,
        le=INT32,
        description="Keeps the first numbers of each vector, and normalizes it again if the model normalizes. "
        "Only a model that was trained for this stays accurate.",
    )
    prompt_name: ShortText = ""
    input_type: Literal["query", "search_query", "document", "search_document", "passage"] | None = Field(
        None,
        description="The first two choose the model's prompt `query`, and the others `document`, `passage` or "
        "`corpus`. It has no effect if the model has no such prompt.",
    )

    def translate(self, context: RequestContext) -> PoolingRequest:
        return self.request(
            context,
            EMBED,
            inputs=self.input,
            param="input",
            dimensions=self.dimensions,
            prompt_name=self.prompt_name or None,
            input_type=INPUT_TYPES.get(self.input_type or "", self.input_type),
        )


class RerankOptions(Body):
    """The fields that shape a reply."""

    documents: Annotated[Any, PlainValidator(lambda sent: _read_documents(sent), list[str | dict[str, Any]])] = None
    top_n: int = Field(0, ge=0, le=INT32, description="0 is all of them.")
    return_documents: bool = True
    # Text Embeddings Inference's names. A body that has `texts` gets its reply in that server's form.
    texts: Annotated[Any, PlainValidator(lambda sent: _read_documents(sent, "texts"), list[str])] = None
    return_text: bool = False

    @property
    def inputs(self) -> list[str]:
        if self.documents and self.texts:
            raise invalid("texts", "cannot be sent with `documents`")
        if not (self.documents or self.texts):
            raise ApiError("missing_field", "`documents` is required.", "documents")
        return self.documents or self.texts


class RerankBody(RerankOptions, PoolingBody):
    harmless = PoolingBody.harmless | {
        **{"rank_fields": [[], ["text"]], "max_chunks_per_doc": [1], "instruction": [""]},
        **{"raw_scores": [False], "truncation_direction": ["right", "Right"]},  # TEI's defaults
    }

    query: str
    max_tokens_per_doc: int | None = Field(None, ge=1, le=INT32, description="It implies `truncate`.")

    def translate(self, context: RequestContext) -> PoolingRequest:
        most = self.max_tokens_per_doc
        return self.request(
            context,
            RERANK,
            bool(most),
            inputs=self.inputs,
            param="texts" if self.texts else "documents",
            query=self.query,
            document_tokens=most,
        )
