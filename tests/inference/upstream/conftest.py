import asyncio
import time
from contextlib import ExitStack

import pytest

from benchmarks.services import TIMEOUT
from inference.interface.backend import EngineRequest, OpenChoice
from inference.interface.card import FEATURES, ModelCard
from inference.interface.params import SamplingParams
from inference.upstream.client import UpstreamClient
from inference.upstream.engine import UpstreamEngine
from inference.upstream.servers import UpstreamModel
from tests.harness.scripted_upstream import KEY, ScriptedUpstream


class Rig:
    """An upstream engine that the test steps, in front of a scripted server. It keeps all that comes out."""

    def __init__(self, stack, tokenizer, kind, places):
        self.upstream = stack.enter_context(ScriptedUpstream(kind))
        stack.callback(self.upstream.shutdown)
        loop = stack.enter_context(asyncio.Runner()).get_loop()

        async def connect():
            return UpstreamClient(self.upstream.url, KEY, TIMEOUT)

        client = loop.run_until_complete(connect())
        stack.callback(lambda: loop.run_until_complete(client.close()))
        served = UpstreamModel("its-own-name", kind, 1000, None)
        card = ModelCard(1000, tokenizer.get_vocab_size(), [2], {}, None, {}, served.features(list(FEATURES)))
        self.engine = UpstreamEngine(loop, client, served, tokenizer, card, places)
        self.outputs, self.failures, self._keys = {}, {}, []
        stack.callback(lambda: [self.engine.abort(key) for key in self._keys])

    def add(self, key, prompt=(5,), owner=None, pieces=(), **params):
        choices = [OpenChoice(index, pieces, len(pieces)) for index in range(params.get("n", 1))]
        self._keys.append(key)
        if failure := self.engine.add(EngineRequest(key, [list(prompt)], SamplingParams(**params), choices, 0, owner)):
            self.failures[key] = failure

    def until(self, condition):
        deadline = time.monotonic() + TIMEOUT
        while not condition():
            assert time.monotonic() < deadline
            outputs, failures = self.engine.step()
            self.engine.check_health()
            self.failures |= {failure.key: failure for failure in failures}
            for output in outputs:
                if (earlier := self.outputs.setdefault((output.key, output.index), output)) is not output:
                    assert output.position == earlier.position + len(earlier.tokens) and not earlier.finish_reason
                    earlier.extend(output)

    def ending(self, key):
        """Steps until the request fails or its first choice ends. Returns the failure, or else that choice's output."""
        self.until(lambda: key in self.failures or getattr(self.outputs.get((key, 0)), "finish_reason", None))
        return self.failures.get(key) or self.outputs[key, 0]

    def run(self, **request):
        key = f"request{len(self._keys)}"
        self.add(key, **request)
        return self.ending(key)


@pytest.fixture
def rig_for(tokenizer):
    with ExitStack() as stack:
        yield lambda kind="", places=4: Rig(stack, tokenizer, kind, places)
