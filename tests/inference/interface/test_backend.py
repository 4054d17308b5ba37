"""The contract of EngineBackend, which the local, the upstream and the fake backend must all keep."""

import json
import subprocess
import sys
import threading
import time
from contextlib import suppress
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from benchmarks import fake
from benchmarks.fake.engine import load_fake
from inference.interface.backend import EngineRequest, OpenChoice
from inference.interface.options import EngineOptions
from inference.interface.params import SamplingParams
from inference.local.loading import load_local
from inference.upstream.loading import load_upstream
from tests.inference.rigs import finish

CONTEXT = 4096
SHORT = SamplingParams(max_tokens=8, temperature=0, ignore_eos=True)
ENDLESS = replace(SHORT, max_tokens=None)


class TokenServer(BaseHTTPRequestHandler):
    """An upstream whose every token depends on those before it. It refuses any schema."""

    def do_GET(self):
        self.start(200)
        self.wfile.write(json.dumps({"data": [{"id": "m", "owned_by": "vllm"}]}).encode())

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path != "/v1/completions" or "response_format" in body:
            return self.start(400)
        self.start(200)
        tokens = body["prompt"]
        with suppress(ConnectionError):
            for _ in range(body["max_tokens"]):
                tokens.append(1000 + sum(tokens) % 997)
                self.wfile.write(f"data: {json.dumps({'choices': [{'token_ids': tokens[-1:]}]})}\n\n".encode())
                time.sleep(0.005)

    def start(self, status):
        self.send_response(status)
        self.end_headers()

    def log_message(self, *given):
        pass


@pytest.fixture(scope="module", params=["local", "upstream", "fake"])
def loaded(request, tiny_model):
    options = EngineOptions(tiny_model, max_model_len=CONTEXT, max_sequences=2, fused=False)
    if request.param == "local":
        yield load_local(options)
    elif request.param == "fake":
        yield load_fake(fake.tokenizer_folder(), options)
    else:
        with ThreadingHTTPServer(("127.0.0.1", 0), TokenServer) as server:
            threading.Thread(target=server.serve_forever, daemon=True).start()
            loaded = load_upstream(replace(options, upstream=f"http://127.0.0.1:{server.server_port}"))
            yield loaded
            loaded.engine._loop.run_until_complete(loaded.engine._client.close())
            server.shutdown()


@pytest.fixture
def engine(loaded):
    """Every test leaves it idle, with nothing allocated."""
    engine = loaded.engine
    yield engine
    assert engine.step() == ([], [])
    assert (len(engine), engine.cache_tokens_used, engine.capacity().idle, engine.check_health()) == (0, 0, True, True)


def test_every_choice_of_every_prompt_gets_its_own_output(engine):
    choices = [OpenChoice(index) for index in range(4)]
    outputs = finish(engine, EngineRequest("a", [[5], [6, 7]], replace(SHORT, n=2), choices))
    first, second, third, fourth = (outputs["a", index] for index in range(4))
    assert first.tokens == second.tokens != third.tokens == fourth.tokens
    for output in outputs.values():
        assert (output.position, len(output.tokens), output.token_count, output.finish_reason) == (0, 8, 8, "length")
        assert "".join(output.texts).rstrip("\ufffd") == engine.tokenizer.decode(output.tokens).rstrip("\ufffd")


def test_a_resumed_choice_goes_on_where_it_was(engine):
    [whole] = finish(engine, EngineRequest("a", [[5]], SHORT)).values()
    [rest] = finish(engine, EngineRequest("b", [[5]], SHORT, [OpenChoice(0, whole.tokens[:3], 3)])).values()
    assert (rest.position, rest.tokens, rest.texts, rest.token_count) == (3, whole.tokens[3:], whole.texts[3:], 8)


def test_a_stop_string_ends_the_output_and_is_named(engine):
    [whole] = finish(engine, EngineRequest("a", [[5]], SHORT)).values()
    text, stop = "".join(whole.texts), "".join(whole.texts[3:6])
    [cut] = finish(engine, EngineRequest("b", [[5]], replace(SHORT, stop=["never said", stop]))).values()
    assert ("".join(cut.texts), cut.finish_reason, cut.stop_string) == (text.partition(stop)[0], "stop", stop)
    assert whole.stop_string is None


def test_an_abort_drops_the_running_and_the_waiting_choices_of_its_request_only(engine):
    engine.add(EngineRequest("a", [[5]], replace(ENDLESS, n=3), [OpenChoice(index) for index in range(3)]))
    while not engine.step().outputs:
        pass
    engine.add(EngineRequest("b", [[6]], SHORT))
    assert (len(engine), engine.capacity().admits(0, 1)) == (4, False)
    for key in "a", "a", "unknown":
        engine.abort(key)
    assert list(finish(engine)) == [("b", 0)]


def test_a_request_with_a_prompt_that_is_too_long_is_refused_whole(engine):
    failure = engine.add(EngineRequest("a", [[5], [5] * CONTEXT], SHORT, [OpenChoice(0), OpenChoice(1)]))
    assert (failure.key, failure.kind, failure.code, len(engine)) == ("a", "final", "context_length_exceeded", 0)


def test_a_request_that_cannot_go_on_fails_alone_and_with_all_its_choices(engine):
    engine.add(EngineRequest("good", [[5]], SHORT))
    engine.add(EngineRequest("bad", [[5]], SamplingParams(n=2, schema={"$ref": "#"}), [OpenChoice(0), OpenChoice(1)]))
    results = []
    while len(engine):
        results.append(engine.step())
    assert [(failure.key, failure.kind) for result in results for failure in result.failures] == [("bad", "final")]
    assert [output.key for result in results for output in result.outputs] == ["good"] * 8


def test_the_fake_imports_no_model_library():
    script = "import sys, benchmarks.fake.engine; print({'torch', 'transformers', 'numba'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"


def test_a_user_who_holds_every_slot_yields_one_to_a_newcomer_and_loses_no_token(engine):
    params, choices = replace(SHORT, max_tokens=60, n=2), [OpenChoice(0), OpenChoice(1)]
    alone = finish(engine, EngineRequest("a", [[5]], params, choices, owner=1))
    engine.add(EngineRequest("b", [[5]], params, choices, owner=1))
    outputs = []
    while len({output.index for output in outputs}) < 2:
        outputs += engine.step().outputs
    assert engine.capacity().admits(0, 1, owner=2) and not engine.capacity().admits(0, 1, owner=1)
    engine.add(EngineRequest("c", [[6]], replace(SHORT, max_tokens=2), owner=2))
    while len(engine):
        outputs += engine.step().outputs
    assert [output.key for output in outputs if output.finish_reason] == ["c", "b", "b"]
    for index in range(2):
        tokens = [token for each in outputs if (each.key, each.index) == ("b", index) for token in each.tokens]
        assert tokens == alone["a", index].tokens
