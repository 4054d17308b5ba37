import asyncio
import time
from contextlib import ExitStack
from dataclasses import replace

import pytest

from benchmarks.services import TIMEOUT
from inference.interface.backend import EngineRequest, OpenChoice
from inference.interface.card import FEATURES, ModelCard
from inference.interface.options import EngineOptions
from inference.interface.params import SamplingParams
from inference.upstream.chat.loading import load_chat_upstream
from inference.upstream.client import UpstreamClient
from inference.upstream.engine import UpstreamEngine
from inference.upstream.servers import UpstreamModel
from tests.harness.scripted_upstream import KEY, ScriptedUpstream
from tests.harness.site import HELLO


class Rig:
    """An upstream engine that the test steps. It keeps all that comes out."""

    def __init__(self, stack, upstream, engine):
        self.upstream, self.engine = upstream, engine
        self.outputs, self.failures, self._requests = {}, {}, {}
        self.waits, self.waiting = [], {}  # the failures that ask for a wait, and when each request's wait ends
        stack.callback(engine._loop.close)
        stack.callback(lambda: engine._loop.run_until_complete(engine._client.close()))
        stack.callback(lambda: [engine.abort(key) for key in self._requests])

    def add(self, key, prompt=(5,), owner=None, pieces=(), scope="", **params):
        choices = [OpenChoice(index, pieces, len(pieces)) for index in range(params.get("n", 1))]
        self._requests[key] = EngineRequest(key, [list(prompt)], SamplingParams(**params), choices, 0, owner, scope)
        if failure := self.engine.add(self._requests[key]):
            self.failures[key] = failure

    def _take_back(self, key):
        """Does what a worker does when a request's wait in the queue has ended."""
        done = [(index, self.outputs.get((key, index))) for index in range(self._requests[key].params.n)]
        choices = [OpenChoice(i, list(each.tokens), each.token_count) if each else OpenChoice(i) for i, each in done]
        del self.waiting[key]
        self.engine.add(replace(self._requests[key], choices=choices))

    def until(self, condition):
        deadline = time.monotonic() + TIMEOUT
        while not condition():
            assert time.monotonic() < deadline
            outputs, failures = self.engine.step()
            self.engine.check_health()
            for failure in failures:
                if failure.kind == "blameless" and failure.retry_after:
                    self.waits.append(failure)
                    self.waiting[failure.key] = time.monotonic() + failure.retry_after
                else:
                    self.failures[failure.key] = failure
            for output in outputs:
                if (earlier := self.outputs.setdefault((output.key, output.index), output)) is not output:
                    assert output.position == earlier.position + len(earlier.tokens) and not earlier.finish_reason
                    earlier.extend(output)
            for key in [key for key, due in self.waiting.items() if due <= time.monotonic()]:
                self._take_back(key)

    def ending(self, key):
        """Steps until the request fails or its first choice ends. Returns the failure, or else that choice's output."""
        self.until(lambda: key in self.failures or getattr(self.outputs.get((key, 0)), "finish_reason", None))
        return self.failures.get(key) or self.outputs[key, 0]

    def run(self, **request):
        key = f"request{len(self._requests)}"
        self.add(key, **request)
        return self.ending(key)

    def chat(self, messages=HELLO, scope="ana", thinking=None, params=None, **body):
        body |= {"messages": messages} | ({"reins_thinking": thinking} if thinking else {})
        return self.run(scope=scope, forwarded=body, **params or {})


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


def scripted(stack, kind=None):
    upstream = stack.enter_context(ScriptedUpstream(kind))
    stack.callback(upstream.shutdown)
    return upstream


@pytest.fixture
def rig_for(stack, tokenizer):
    """An engine that sends token ids to a scripted server."""

    def make(kind="", slots=4):
        upstream, loop = scripted(stack, kind), asyncio.new_event_loop()

        async def connect():
            return UpstreamClient(upstream.url, KEY, TIMEOUT)

        client, served = loop.run_until_complete(connect()), UpstreamModel("its-own-name", kind, 1000, None)
        card = ModelCard(1000, tokenizer.get_vocab_size(), [2], {}, None, {}, served.features(list(FEATURES)))
        return Rig(stack, upstream, UpstreamEngine(loop, client, served, tokenizer, card, slots, wait=90))

    return make


@pytest.fixture
def chat_rig(stack):
    """An engine that sends chats to a scripted provider, or by default to a server that the test scripts."""

    def make(provider=None, kind=None, path=None, **options):
        upstream = stack.enter_context(provider()) if provider else scripted(stack, kind)
        url = upstream.url if path is None else upstream.url.removesuffix("/v1") + path
        options = {"upstream": url, "upstream_key": KEY, "upstream_api": "chat"} | options
        return Rig(stack, upstream, load_chat_upstream(EngineOptions("m", **options)).engine)

    return make
