"""A stream has the same events whether the broker writes them, or its own task does."""

import asyncio
import json
import re

import pytest

from requests_app.admission.requests import RequestContext
from requests_app.api.anthropic.views import MessagesProtocol
from requests_app.api.event_streams import encode_stream
from requests_app.api.openai.choices import ChatProtocol, CompletionProtocol
from requests_app.api.openai.responses.views import ResponsesProtocol
from requests_app.lifecycle import transitions
from requests_app.lifecycle.changes import AbortCause
from requests_app.models import Request
from requests_app.streaming import broker as brokers
from requests_app.streaming import catch_up
from requests_app.streaming.broker import ChoiceUpdate, StreamBroker

HELLO = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 999}
BODIES = {
    ChatProtocol: HELLO | {"stream_options": {"include_usage": True}},
    CompletionProtocol: {"prompt": "Hi"},
    MessagesProtocol: HELLO,
    ResponsesProtocol: {"input": "Hi"},
}
RUNS = [
    ([""], [{"reasoning": "Hm"}]),
    (["a"], None),
    (['"\0é\ud83d', "\n"], None),
    ([""], None),
    ([""], [{"reasoning": "More"}]),
    (["b"], None),
    (["c"], None),
]


class Client:
    """It is the stream's outlet, and also reads what the stream's task yields."""

    def __init__(self, world, broker, kind, request, has_outlet=True):
        self.is_clear, self.has_finished, self.writes, self.yielded = True, False, [], 0
        self.protocol = kind()
        self.protocol.read_call(RequestContext(world.caller), lambda: BODIES[kind] | {"stream": True})
        self._arguments = request, broker.subscribe(request.public_id, [0]), {"outlet": self} if has_outlet else {}

    async def read(self):
        async for data in encode_stream(self.protocol, *self._arguments):
            self.yielded += 1
            self.write(data)

    def write(self, data):
        assert not self.has_finished
        self.writes.append(data)

    def finish(self, data):
        self.write(data)
        self.has_finished = True


async def settle():
    for _ in range(5):
        await asyncio.sleep(0)


def progress(request, first, texts, marks, finish_reason=None):
    completed = [[request.public_id, 3, 0, 9, 2, 0, 0, "2030-01-01T00:00:00+00:00"]] if finish_reason else []
    runs = [[request.public_id, 0, first, texts, marks, finish_reason]]
    return {"type": "progress", "started": [], "runs": runs, "completed": completed, "ids": []}


@pytest.mark.parametrize("kind", BODIES)
def test_a_client_that_keeps_up_gets_the_same_writes_without_its_task(world, kind):
    broker, request = StreamBroker(web=0), world.admit()
    quick, plain, slow = (Client(world, broker, kind, request, has_outlet) for has_outlet in (True, False, True))

    async def stream():
        reading, first = asyncio.gather(quick.read(), plain.read(), slow.read()), 0
        for number, (texts, marks) in enumerate(RUNS):
            await settle()
            slow.is_clear = number % 2 == 0
            broker._handle(progress(request, first, texts, marks))
            first += len(texts)
        await settle()
        broker._handle(progress(request, first, ["z"], None, "length"))
        await reading

    asyncio.run(stream())
    assert quick.writes == plain.writes == slow.writes
    assert (quick.yielded, quick.has_finished) == (1, True)
    assert 1 < slow.yielded < plain.yielded
    events = [json.loads(each) for each in re.findall(rb"^data: ({.*)", b"".join(quick.writes), re.MULTILINE)]
    assert json.dumps('"\0é\ud83d')[:-1] in json.dumps(events)


def test_a_responses_plain_text_has_the_events_that_it_would_have_among_other_pieces(world):
    request, pieces = world.admit(), [(text, marks and marks[0]) for texts, marks in RUNS for text in texts]

    def frames(groups):
        protocol = Client(world, StreamBroker(web=0), ResponsesProtocol, request).protocol
        protocol.begin(request)
        return [frame for group in groups for frame in protocol.encode(None, [ChoiceUpdate(0, group, 0, None)])]

    assert frames([[piece] for piece in pieces]) == frames([pieces])


def test_a_fault_in_one_streams_encoding_ends_only_that_stream(world):
    broker, request = StreamBroker(web=0), world.admit()
    broken, other = (Client(world, broker, ChatProtocol, request) for _ in range(2))
    broken.protocol.encode = lambda *arguments: 1 / 0

    async def stream():
        reading = asyncio.gather(broken.read(), other.read(), return_exceptions=True)
        await settle()
        broker._handle(progress(request, 0, ["a"], None, "stop"))
        return await reading

    assert list(map(type, asyncio.run(stream()))) == [ZeroDivisionError, type(None)]
    assert (broken.has_finished, other.has_finished) == (False, True)


def test_an_abort_of_many_streams_takes_one_read_and_tells_each_its_own_counts(world, monkeypatch):
    broker, reads, read_heads = StreamBroker(web=0), [], brokers.read_heads
    requests = [world.admit(prompts=[[1] * length]) for length in range(1, 31)]
    clients = [Client(world, broker, ChatProtocol, request) for request in requests]
    transitions.abort(Request.objects.all(), AbortCause("timeout"))
    monkeypatch.setattr(brokers, "read_heads", lambda ids: reads.append(ids) or read_heads(ids))
    monkeypatch.setattr(brokers, "ENDINGS_AT_ONCE", 7)
    monkeypatch.setattr(brokers, "CLEANUP_DELAY_SECONDS", 0)
    monkeypatch.delattr(catch_up, "read_snapshots")

    async def stream():
        reading = asyncio.gather(*(client.read() for client in clients))
        await settle()
        polling = asyncio.create_task(broker.poll())
        await reading
        polling.cancel()

    asyncio.run(stream())
    assert len(reads) == 1
    for length, client in enumerate(clients, 1):
        ending, usage, error = map(json.loads, re.findall(rb"data: ({.*)", client.writes[-1]))
        assert (ending["choices"][0]["finish_reason"], usage["usage"]["prompt_tokens"]) == ("abort", length)
        assert "timeout" in error["error"]["message"]
