"""The protocols and routes that embed and rerank. A reply is built from the stored vectors as it is sent."""

import base64
from abc import abstractmethod
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from django.http import HttpResponseBase, JsonResponse

from requests_app.admission.requests import PoolingRequest, RequestContext
from requests_app.api import replies
from requests_app.api.base import ApiView
from requests_app.api.control.stored_records import stored_input
from requests_app.api.openai.choices import OpenAIProtocol
from requests_app.api.pooling.bodies import EmbeddingBody, EmbeddingOptions, RerankBody, RerankOptions
from requests_app.api.protocol import Json
from requests_app.api.schemas import named, operation
from requests_app.core import json_text, threads
from requests_app.core.errors import CODES, ApiError
from requests_app.core.reply_memory import Meter
from requests_app.lifecycle import vectors
from requests_app.models import Request
from requests_app.models.fields import compact_json
from requests_app.streaming.answering import learn_model

KEPT_CHARACTERS = 2**16  # of documents, that a call keeps while it waits. More are read back from its record


class PoolingProtocol(OpenAIProtocol):
    field: str  # of the reply, that has the results

    @abstractmethod
    def head(self, tokens: int) -> Json:
        """The reply's other fields, besides `id` and `model`."""

    @abstractmethod
    def results(self, request: Request, meter: Meter) -> Iterator[str]:
        """The JSON text of each result."""

    def whole(self, request: Request, tokens: int, meter: Meter) -> Iterator[str]:
        yield replies.opening({"id": request.public_id, "model": request.model} | self.head(tokens), self.field)
        yield from replies.joined([text] for text in self.results(request, meter))
        yield "}"


class EmbeddingProtocol(PoolingProtocol):
    endpoint, id_prefix, field = Request.Endpoint.EMBEDDINGS, "embd-", "data"

    def parse(self, context: RequestContext) -> PoolingRequest:
        self._read_options(context.body)
        return EmbeddingBody.read(context.body).translate(context)

    def stored_reply(self, request: Request, body: Json, meter: Meter) -> Iterator[str]:
        """The reply to a completed request, built from its record alone."""
        self._read_options(body)
        return self.whole(request, request.prompt_tokens, meter)

    def _read_options(self, body: Any) -> None:
        options = EmbeddingOptions.read(body)
        self._count, self._is_base64 = len(options.input), options.encoding_format == "base64"

    def head(self, tokens: int) -> Json:
        return {"object": "list", "usage": {"prompt_tokens": tokens, "total_tokens": tokens}}

    def results(self, request: Request, meter: Meter) -> Iterator[str]:
        index = 0
        for some in vectors.read(request, self._count):
            meter.count(some.nbytes * (1 if self._is_base64 else 6))  # so a large reply is known before it is built
            for row in some:
                text = f'"{base64.b64encode(row).decode()}"' if self._is_base64 else compact_json(row.tolist())
                yield f'{{"object":"embedding","index":{index},"embedding":{text}}}'
                index += 1


class RerankProtocol(PoolingProtocol):
    endpoint, id_prefix, field = Request.Endpoint.RERANK, "rerank-", "results"

    def parse(self, context: RequestContext) -> PoolingRequest:
        options = RerankOptions.read(context.body)
        documents, self._is_tei = options.inputs, bool(options.texts)
        self._count, self._top_n = len(documents), options.top_n
        self._returns_documents = options.return_text if self._is_tei else options.return_documents
        self._documents = documents if sum(map(len, documents)) <= KEPT_CHARACTERS else None
        return RerankBody.read(context.body).translate(context)

    def head(self, tokens: int) -> Json:
        return {"usage": {"total_tokens": tokens}}

    def whole(self, request: Request, tokens: int, meter: Meter) -> Iterator[str]:
        if self._is_tei:
            return replies.joined([text] for text in self.results(request, meter))
        return super().whole(request, tokens, meter)

    def results(self, request: Request, meter: Meter) -> Iterator[str]:
        scores = np.concatenate(list(vectors.read(request, self._count)))[:, 0]
        documents = self._returns_documents and (self._documents or _stored_documents(request, meter))
        for index in np.argsort(-scores, kind="stable")[: self._top_n or None].tolist():
            score, text = float(scores[index]), {"text": documents[index]} if documents else {}
            if self._is_tei:
                yield json_text.dumps({"index": index, "score": score} | text)
            else:
                yield json_text.dumps({"index": index, "relevance_score": score} | (text and {"document": text}))


def _stored_documents(request: Request, meter: Meter) -> list[str]:
    text = "".join(stored_input(request.pk, request.public_id, meter))
    return RerankOptions.read(json_text.loads(text)).inputs


class PoolingView(ApiView):
    """Admits a request, and answers once all of its inputs are done. A waiting client holds no thread."""

    ends_with_client = True
    protocol: type[PoolingProtocol]

    async def post(self, request: Any) -> HttpResponseBase:
        protocol = self.protocol()
        async with self._permit:
            row, subscription = await request.scope["connection"].start(await self.read_call(protocol))
        async for _ in subscription.updates():
            pass
        await learn_model(row, subscription)
        final, headers = subscription.result(), {"X-Request-Id": row.public_id}
        head = {"id": row.public_id, "model": row.model} | protocol.head(final.prompt_tokens)
        if final.status != Request.Status.COMPLETED:  # Part of the results could be mistaken for all of them.
            error = final.error or ApiError("request_aborted", "The request was aborted by its owner.").to_json()
            headers["X-Should-Retry"] = "false"
            return JsonResponse(head | protocol.encode_error(error), status=CODES[error["code"]][0], headers=headers)
        build = partial(protocol.whole, row, final.prompt_tokens)
        return await threads.reading.run(replies.json_reply, row.user_id, build, 200, headers)


@operation("embed", "Embed texts", named("Embeddings"), EmbeddingBody, {"input": "Hello"}, admits=True)
class EmbeddingsView(PoolingView):
    protocol = EmbeddingProtocol


@operation(
    "rerank",
    "Rank documents",
    {"anyOf": [named("Ranking"), named("TeiRanking")]},
    RerankBody,
    {"query": "Hi", "documents": ["Hi"]},
    admits=True,
)
class RerankView(PoolingView):
    protocol = RerankProtocol
