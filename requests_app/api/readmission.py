"""Moves requests that have no output yet to the weights that now serve their model.

Those may have another tokenizer and template, so each request is prepared again from the body that its caller sent.
"""

import asyncio
import time
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import Any

from django.db import DatabaseError
from django.db.models import Exists, OuterRef

from requests_app.admission import calls, catalog
from requests_app.admission.costs import CallCosts
from requests_app.admission.fallbacks import has_token_ids
from requests_app.admission.requests import AnyRequest, RequestContext
from requests_app.api.anthropic.bodies import MessageBody
from requests_app.api.ollama.bodies import OllamaChatBody, OllamaEmbedBody, OllamaGenerateBody
from requests_app.api.openai.bodies import ChatBody, CompletionBody
from requests_app.api.openai.responses.builder import stored_texts
from requests_app.api.openai.responses.input import ResponseBody
from requests_app.api.openai.responses.transcripts import StoredTranscript
from requests_app.api.openai.tokens import TokensBody
from requests_app.api.pooling.bodies import EmbeddingBody, RerankBody
from requests_app.auth.callers import Caller
from requests_app.core import database, json_text, threads
from requests_app.core.errors import ApiError, as_api_error
from requests_app.core.sharing import owner
from requests_app.core.writer import writer
from requests_app.lifecycle import queue, transitions
from requests_app.lifecycle.changes import PreparedRequest
from requests_app.models import ModelRevision, Process, Request

LOOK_SECONDS = 0.5
SLICE_SECONDS = 0.05
AT_ONCE = 32

_BODIES: dict[str, Any] = {
    Request.Endpoint.CHAT: ChatBody,
    Request.Endpoint.COMPLETIONS: CompletionBody,
    Request.Endpoint.TOKENS: TokensBody,
    Request.Endpoint.MESSAGES: MessageBody,
    Request.Endpoint.EMBEDDINGS: EmbeddingBody,
    Request.Endpoint.RERANK: RerankBody,
    Request.Endpoint.OLLAMA_CHAT: OllamaChatBody,
    Request.Endpoint.OLLAMA_GENERATE: OllamaGenerateBody,
    Request.Endpoint.OLLAMA_EMBED: OllamaEmbedBody,
}


async def run() -> None:
    """Every web process runs it. Two may prepare the same request, and only the first moves it."""
    owner.set("readmission")
    while True:
        has_moved = False
        with suppress(DatabaseError), database.tolerating("Moving requests to new weights"):
            has_moved = await threads.batches.run(move_some)
        await asyncio.sleep(0 if has_moved else LOOK_SECONDS)


def move_some() -> bool:
    """Returns whether there were any to move."""
    outcomes: dict[Request, PreparedRequest | ApiError] = {}
    until = time.thread_time() + SLICE_SECONDS
    for revision, name in _replaced_revisions().run():
        try:
            model = catalog.resolve(name)
        except ApiError:
            continue
        waiting = Request.objects.queued().filter(revision=revision, pieces=0).order_by(*queue.ORDER)
        for request in waiting[:AT_ONCE] if model.revision_id != revision else ():
            if outcomes and time.thread_time() > until:
                break
            outcomes[request] = _prepare(request, model)
    if outcomes:
        writer.submit(transitions.readmit, outcomes).result()
    return bool(outcomes)


def _prepare(request: Request, model: catalog.ServedModel) -> PreparedRequest | ApiError:
    """The caller's rights were checked at admission, and the request keeps its priority and its price."""
    try:
        translated = translate(request)
        if has_token_ids(translated) and not _has_same_tokenizer(request, model):
            raise ApiError("invalid_value", "It has token ids, which stand for other text in the new tokenizer.")
        model = model.with_adapter(request.adapter) if request.adapter else model
        return calls.prepare(translated, model, CallCosts(request.user_id))
    except Exception as error:
        if database.is_outage(error):
            raise
        message = f"Other weights are now served as {model.name}, and cannot take this request"
        return ApiError("model_unavailable", f"{message}: {as_api_error(error).message}", "model")


def translate(request: Request) -> AnyRequest:
    """The request as its caller sent it, but for its priority, which has been settled."""
    return replace(_translate(request), priority=None)


def _translate(request: Request) -> AnyRequest:
    body = json_text.loads(*stored_texts(request, "input"))
    caller = Caller(request.user, request.key)
    context = RequestContext(caller, request.transport, body=body, endpoint=request.endpoint, model=request.model)
    if request.endpoint == Request.Endpoint.RESPONSES:
        return ResponseBody.read(body).translate(context, StoredTranscript(request.pk).parse())
    return _BODIES[request.endpoint].read(body).translate(context)


def _has_same_tokenizer(request: Request, model: catalog.ServedModel) -> bool:
    new = ModelRevision.objects.filter(pk=model.revision_id).values("tokenizer")
    return ModelRevision.objects.filter(pk=request.revision_id or 0, tokenizer__in=new).exists()


@cache
def _replaced_revisions() -> database.CompiledQuery:
    """The revisions for which requests wait in vain, while an engine serves their model with other weights."""
    serving = Process.objects.serving().filter(model=OuterRef("name"), revision__isnull=False)
    waiting = Request.objects.queued().filter(revision=OuterRef("pk"), pieces=0)
    replaced = ModelRevision.objects.filter(Exists(serving), ~Exists(serving.filter(revision=OuterRef("pk"))))
    return database.CompiledQuery(replaced.filter(Exists(waiting)).values_list("pk", "name"))
