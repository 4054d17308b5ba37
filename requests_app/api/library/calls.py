"""Serves one call of a script: a list of any size, which ends with the socket that it came on.

The script sends lines of JSON: {"endpoint", "name", "count"}, and then a body for each prompt. It is sent lines with
{"ended": [[index, result, is_aborted, error], …], "tokens"}, or one with {"error"}. The socket closes only once nothing
of the call is live, so a script that stops sending can wait for its abort.
"""

import asyncio
import json
import re
import socket
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from django.contrib.auth.models import User
from django.db import DatabaseError, transaction

from inference.text.prompts import PromptEncoder
from requests_app.admission import calls, catalog, refusals
from requests_app.admission.requests import RequestContext
from requests_app.api.decoding import decode
from requests_app.api.library import named_runs, results
from requests_app.api.openai.choices import ChatProtocol, CompletionProtocol
from requests_app.api.pooling.views import EmbeddingProtocol
from requests_app.auth.callers import Caller
from requests_app.core import database, limits, shared_reads, threads
from requests_app.core.errors import ApiError, as_api_error, too_long
from requests_app.core.sharing import owner
from requests_app.core.writer import writer
from requests_app.lifecycle import transitions, vectors
from requests_app.lifecycle.changes import AbortCause, PreparedRequest
from requests_app.models import Request
from requests_app.operations import key_changes
from requests_app.streaming.connection import ClientConnection, Clients

PROTOCOLS: dict[str, Any] = {each.endpoint: each for each in (ChatProtocol, CompletionProtocol, EmbeddingProtocol)}
AT_ONCE = 200  # requests that one job prepares or reads. A script that leaves waits for no more than that
GATHER_SECONDS = 0.25  # for which ended requests wait to be read together, unless they are the last


class ItemError(Exception):
    def __init__(self, error: ApiError, index: int) -> None:
        self.error, self.index = error.within(index), index


class ScriptCall:
    def __init__(self, clients: Clients, account: str, model: str) -> None:
        """`account` is the system account that runs the script."""
        self._clients, self._account, self._model = clients, account, model
        self._lease = clients.issue_lease()
        self._ended: dict[int, int] = {}  # the primary key of each request that has not been read yet, by index
        self._earlier: set[int] = set()  # the indexes that an earlier call with the same name has completed
        self._left = 0  # requests that have not ended
        self._has_ended, self._all_have_ended = asyncio.Event(), asyncio.Event()

    async def serve(self, line: socket.socket) -> None:
        reader, self._writer = await asyncio.open_unix_connection(sock=line, limit=2**40)
        try:
            with suppress(ConnectionError, asyncio.IncompleteReadError):
                head = json.loads(await reader.readuntil())
                bodies = [await reader.readuntil() for _ in range(head["count"])]
                async with asyncio.TaskGroup() as group:
                    work = group.create_task(self._answer(head["endpoint"], head["name"], bodies))
                    with suppress(ConnectionError):
                        await reader.read()
                    work.cancel()
        finally:
            with suppress(DatabaseError):  # The runtime then aborts what the released lease has left.
                await threads.aborts.run(self._abort)
            self._clients.release_lease(self._lease, abort=False)
            self._writer.transport.abort()

    async def _answer(self, endpoint: str, name: str | None, bodies: list[bytes]) -> None:
        try:
            if name and len(name) > limits.NAME_LENGTH:
                raise too_long("name", name, limits.NAME_LENGTH)
            caller = Caller(await threads.admission.run(_user_of, self._account))
            context = RequestContext(caller, Request.Transport.LIBRARY, session=name)
            with ClientConnection(self._clients, is_http=False) as connection:
                owner.set(caller.user.pk)
                await self._run(await self._prepare(context, endpoint, bodies), context, connection)
        except ItemError as refused:
            self._send(error={"message": refused.error.message, "index": refused.index})
        except Exception as failure:
            error = as_api_error(failure.exceptions[0] if isinstance(failure, ExceptionGroup) else failure)
            self._send(error={"message": error.message, "is_invalid": error.status in (400, 409)})

    async def _prepare(self, context: RequestContext, endpoint: str, bodies: list[bytes]) -> list[calls.Call]:
        """Checks every item before any is admitted. Each is a call of its own, so that no limit is on their sum."""

        def read(index: int) -> calls.Call:
            labelled = replace(context, label=named_runs.label(index, len(bodies)))
            call = PROTOCOLS[endpoint]().read_call(labelled, partial(_decode, bodies[index]))
            return calls.prepare_all(call)

        def read_some(indexes: Sequence[int]) -> list[calls.Call]:
            shared_reads.current.set(shared_reads.SharedReads())
            return [read(index) for index in indexes]

        prepared: list[calls.Call] = []
        for indexes in database.in_batches(range(len(bodies)), AT_ONCE):
            for call in await threads.admission.run(read_some, indexes):
                await calls.fetch_and_prepare(call)
                if call.error:
                    refused = ItemError(call.error, len(prepared))
                    await refusals.record(replace(call.context, model=self._model), refused.error)
                    raise refused if call.error.status < 500 else call.error
                prepared.append(call)
        return prepared

    async def _run(self, items: list[calls.Call], context: RequestContext, connection: ClientConnection) -> None:
        new = {index: call.prepared[0] for index, call in enumerate(items)}
        if context.session:
            self._ended, new = await threads.admission.run(named_runs.resume, context, new)
            self._earlier = set(self._ended)
        self._left, model = len(new), await threads.admission.run(catalog.resolve, self._model)
        async with asyncio.TaskGroup() as group:
            group.create_task(self._report(len(items), model.encoder))
            for indexes in _transactions(new):
                call = calls.Call(replace(items[indexes[0]].context, model=self._model))
                call.prepared = [new[index] for index in indexes]
                for index, request in zip(indexes, await calls.admit(call, self._lease), strict=True):
                    group.create_task(self._follow(index, request, connection))

    async def _follow(self, index: int, request: Request, connection: ClientConnection) -> None:
        subscription = connection.attach(request.public_id, [0] * request.choice_count)
        subscription.skip_output()
        async for _ in subscription.updates():
            pass
        connection.release(subscription)
        self._ended[index], self._left = request.pk, self._left - 1
        self._has_ended.set()
        if not self._left:
            self._all_have_ended.set()

    async def _report(self, unsent: int, encoder: PromptEncoder) -> None:
        """Results are read as they come, since a retention time may be shorter than the call."""
        while unsent:
            if not self._ended:
                self._has_ended.clear()
                await self._has_ended.wait()
            with suppress(TimeoutError):
                async with asyncio.timeout(GATHER_SECONDS if self._left else 0):
                    await self._all_have_ended.wait()
            ended, self._ended = self._ended, {}
            for some in database.in_batches(list(ended), AT_ONCE):
                pks = [ended[index] for index in some]
                read = partial(results.read, pks, encoder)
                found = await threads.reading.run_unchecked(database.retry_until_available, read)
                tokens = sum(each.tokens for index, each in zip(some, found, strict=True) if index not in self._earlier)
                rows = [
                    [index, each.result, each.is_aborted, each.error] for index, each in zip(some, found, strict=True)
                ]
                self._send(ended=rows, tokens=tokens)
                if any(each.has_vectors for each in found):
                    writer.submit(vectors.delete, pks)
                with suppress(ConnectionError):  # `serve` notices that too, and ends the call.
                    await self._writer.drain()
            unsent -= len(ended)

    def _send(self, **message: Any) -> None:
        self._writer.write(f"{json.dumps(message)}\n".encode())

    def _abort(self) -> None:
        """A long list takes several transactions, so that a server beside the script can write in between."""
        leased = Request.objects.held_by(self._lease.web).filter(hold=self._lease.token)
        transitions.separately(partial(transitions.abort, cause=AbortCause(Request.Reason.DISCONNECT)), leased)


def _decode(body: bytes) -> Any:
    if len(body) > limits.BODY_BYTES:
        raise ApiError("body_too_large", f"One prompt may have at most {limits.BODY_BYTES} bytes, as JSON.")
    return decode(body.decode())


def _transactions(new: dict[int, PreparedRequest]) -> list[list[int]]:
    """The indexes that are admitted together. No transaction is larger than an HTTP call could make it."""
    groups: list[list[int]] = []
    room = 0
    for index, each in new.items():
        if room <= 0 or len(groups[-1]) == limits.PROMPTS_PER_CALL:
            groups.append([])
            room = limits.BODY_BYTES
        groups[-1].append(index)
        room -= each.size
    return groups


def _user_of(account: str) -> User:
    """Scripts have a user of their own, because someone else may sign in under the system account's name."""
    name = re.sub(r"[^\w.@+-]", "_", f"{account}@script")
    if not (user := User.objects.filter(username=name).first()):
        with transaction.atomic():
            database.advisory_lock(name)
            user = User.objects.filter(username=name).first() or key_changes.new_user(name, "user")
    if not user.is_active:
        raise ApiError("permission_denied", f"An operator has disabled the user {name}, whose requests these would be.")
    return user
