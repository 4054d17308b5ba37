"""How the chat engine reads odd replies and errors, what it counts, and which calls it makes again."""

import itertools
import json
import socketserver
import threading
import time

import pytest

from inference.interface.backend import EngineRequest
from inference.interface.errors import ModelError
from inference.interface.params import ANSWER, SamplingParams
from inference.upstream import backoff
from inference.upstream.address import Address
from tests.harness.scripted_upstream import WAIT, deltas, end_chat, refusal

FINE = [*deltas("Hi"), *end_chat()]
DONE = b"data: [DONE]\n\n"
COUNTS = {"prompt_tokens": 4000, "completion_tokens": 2500}
NUMBER = {"checked_schemas": {ANSWER: {"type": "integer"}}}


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(backoff, "FIRST_SECONDS", 0.01)
    monkeypatch.setattr(backoff, "PACE_SECONDS", 0.01)
    monkeypatch.setattr("inference.upstream.chat.engine.FAILURE_SECONDS", 0.01)


@pytest.fixture
def rig(chat_rig):
    return chat_rig()


def calling(*arguments, **part):
    return deltas(*({"tool_calls": [{"function": {"name": "f", "arguments": each}} | part]} for each in arguments))


def counts(output):
    return output.prompt_tokens, output.cached_tokens, output.token_count, output.is_estimate


@pytest.mark.parametrize(
    ("usage", "expected"),
    [
        (
            {"completion_tokens": 3, "total_tokens": 923, "completion_tokens_details": {"reasoning_tokens": 900}},
            (20, 0, 903, 900),
        ),
        ({"completion_tokens": 903, "total_tokens": 923, "reasoning_tokens": 900}, (20, 0, 903, 900)),
        ({"completion_tokens": 3, "reasoning_tokens": 900}, (20, 0, 903, 900)),
        ({"completion_tokens": 3, "total_tokens": 73, "cache_read_input_tokens": 50}, (70, 50, 3, 0)),
        ({"completion_tokens": 3, "total_tokens": 23, "cache_read_input_tokens": 8}, (20, 8, 3, 0)),
    ],
)
def test_the_counts_are_all_that_was_billed(rig, usage, expected):
    rig.upstream.play([*deltas("Hi"), *end_chat(prompt_tokens=20, **usage)])
    output = rig.chat()
    assert (*counts(output)[:3], output.reasoning_tokens) == expected


def test_a_prompt_and_an_output_that_are_counted_in_different_chunks_both_count(rig):
    first, last = (
        {"usage": {"input_tokens": 20, "output_tokens": 0}},
        {"usage": {"input_tokens": 0, "output_tokens": 9}},
    )
    rig.upstream.play([first, *deltas("Hi"), end_chat()[0] | last])
    assert counts(rig.chat()) == (20, 0, 9, False)


@pytest.mark.parametrize(
    ("script", "params"),
    [
        ([*deltas("Hi"), *end_chat(**COUNTS)], NUMBER),
        ([*deltas("Hi"), *end_chat(**COUNTS)], {"must_call": True}),
        ([*calling("{no"), *end_chat(**COUNTS)], {}),
        (end_chat("malformed_function_call", **COUNTS), {}),
        ([*deltas("Hi"), {"error": {"code": 429}, "usage": COUNTS}], {}),
        ([{"choices": [{"error": {"code": 502}, "finish_reason": "error"}], "usage": COUNTS}], {}),
    ],
)
def test_a_request_that_fails_has_the_counts_of_each_of_its_calls(rig, script, params):
    both = threading.Barrier(2)
    rig.upstream.answer(lambda body: both.wait() * [] + script)
    failure = rig.chat(params=params | {"n": 2})
    assert (failure.kind, failure.is_unbilled, len(rig.upstream.bodies)) == ("final", False, 2)
    assert [counts(each) for each in rig.outputs.values()] == [(4000, 0, 2500, False)] * 2


def test_a_prompt_that_any_server_has_cut_is_an_error_with_its_counts(rig):
    long = "one two three " * 1400
    rig.upstream.play(FINE, FINE, (200, {"data": [{"embedding": [1]}], "usage": {"prompt_tokens": 512}}))
    assert rig.chat([{"role": "user", "content": long}]).code == "context_length_exceeded"
    assert rig.chat([{"role": "user", "content": long}], truncate_prompt_tokens=11).finish_reason == "stop"
    assert rig.run(task="embed", forwarded={"input": [long]}).code == "context_length_exceeded"
    assert [each.prompt_tokens for each in rig.outputs.values()] == [11, 11, 512]


WHOLE = {"choices": [{"message": {"role": "assistant", "content": "Hi"}, "finish_reason": "stop"}], "usage": COUNTS}


@pytest.mark.parametrize(
    "script",
    [
        [*deltas("Hi"), DONE],
        [*deltas("Hi"), b"data: [DONE]"],
        [*deltas("Hi"), *end_chat("STOP")],
        [b"\xef\xbb\xbfdata:" + json.dumps(deltas("Hi")[0]).encode() + b"\n", {"type": "ping"}, *end_chat()],
        [*deltas({"content": [{"type": "text", "text": "Hi"}]}), *end_chat()],
        (200, WHOLE),
        (200, [b"\n\n", json.dumps(WHOLE, indent=2).encode()]),
    ],
    ids=range(7),
)
def test_an_odd_stream_is_read(rig, script):
    rig.upstream.play(script)
    output = rig.chat()
    assert ("".join(output.texts), output.finish_reason, any(output.marks)) == ("Hi", "stop", False)


@pytest.mark.parametrize(
    ("script", "arguments"),
    [
        (calling("{}", '{"a"', ":1}", index=0, id="x"), ['{"a":1}']),
        (calling("{}", '{"a"', ":1}", index=0), ['{"a":1}']),
        (calling('{"a"', ":1}", "{}", index=0), ['{"a":1}']),
        (calling('{"a"', ":1}", '{"a":1}', index=0), ['{"a":1}']),
        (calling('{"a":1}', {"a": 2}, id=""), ['{"a":1}', '{"a": 2}']),
        (calling(None), ["{}"]),
    ],
)
def test_odd_fragments_make_whole_calls(rig, script, arguments):
    rig.upstream.play(script + end_chat())
    assert [call["arguments"] for call in rig.chat().marks[-1]["calls"]] == arguments


def test_a_models_refusal_is_an_answer_even_under_a_schema(rig):
    rig.upstream.play([*deltas({"refusal": "No."}), *end_chat()])
    output = rig.chat(params=NUMBER | {"must_call": True})
    assert (output.finish_reason, output.marks[0], output.texts[0]) == ("stop", {"refusal": "No."}, "")


def gemini(status, message, /, **more):
    return status, [json.dumps([{"error": {"code": status, "message": message} | more}]).encode()]


@pytest.mark.parametrize(
    ("script", "code"),
    [
        (gemini(400, "The input token count (9) exceeds the maximum number of tokens allowed (8)."), "context"),
        (refusal(400, "prompt is too long: 9 tokens > 8 maximum"), "context"),
        (refusal(400, "This model's maximum prompt length is 8 but the request contains 9 tokens."), "context"),
        (refusal(400, "Invalid request: Your request exceeded model token limit: 8"), "context"),
        (refusal(500, "input (9 tokens) is too large to process: the input is too large"), "context"),
        ([{"error": {"message": "Too much.", "code": "context_length_exceeded"}}], "context"),
        (refusal(400, "max_tokens is too large: 9. This model supports at most 8 completion tokens."), "invalid"),
        (refusal(400, "'max_tokens' is too large: 9. This model's maximum context length is 8 tokens."), "invalid"),
        (refusal(400, "Invalid 'tools': array too long. Expected an array with maximum length 128."), "invalid"),
        (refusal(413, "The image is too large."), "invalid"),
        ((400, [b"A plain text."]), "invalid"),
    ],
)
def test_only_an_overflow_is_called_one_and_the_upstreams_words_are_kept(rig, script, code):
    rig.upstream.play(script)
    failure = rig.chat()
    assert (failure.kind, failure.code.partition("_")[0], failure.is_unbilled) == ("final", code, True)
    assert failure.message.partition(": ")[2].rstrip(".") in str(script)


@pytest.mark.parametrize(
    ("script", "fault"),
    [
        ((429, {"error": {"message": "Pay.", "code": "insufficient_quota"}}), "no balance"),
        ((429, {"error": {"message": "Suspended.", "type": "exceeded_current_quota_error"}}), "no balance"),
        (refusal(400, "Your credit balance is too low to access the API."), "no balance"),
        (refusal(402), "no balance"),
        (gemini(429, "Quota exceeded for metric: requests, limit: 0", status="RESOURCE_EXHAUSTED"), "no balance"),
        (refusal(429, "Tokens per day limit exceeded."), "daily limit"),
        (refusal(429, "Request too large for m on tokens per min (TPM): Limit 30000, Requested 45000."), None),
        (refusal(413, "Request too large on tokens per minute (TPM): Limit 6000, Requested 9000, please reduce"), None),
        (refusal(429, Retry_After="3000"), "calls wait"),
        (gemini(400, "API key not valid. Please pass a valid API key."), "does not accept Reins's key"),
        (refusal(404), "check its URL"),
    ],
)
def test_what_waiting_cannot_cure_is_declined_at_once(rig, script, fault):
    rig.upstream.play(script, FINE)
    failure = rig.chat()
    assert (failure.kind, failure.is_unbilled, len(rig.upstream.bodies)) == ("declined", True, 1)
    assert fault in rig.engine.fault if fault else rig.engine.fault is None
    assert (rig.chat().finish_reason, rig.engine.fault) == ("stop", None)


@pytest.mark.parametrize(
    "script",
    [
        refusal(429, "Rate limit reached on tokens per min (TPM): Limit 30000, Used 29000, Requested 2000."),
        gemini(429, "You exceeded your current quota.", status="RESOURCE_EXHAUSTED", details=[{"retryDelay": "0s"}]),
        refusal(429, Retry_After="3000", Retry_After_Ms="5"),
        [{"choices": [], "provider": "First"}, {"error": {"code": 503}}],
        500,
    ],
)
def test_what_may_pass_is_waited_out_at_no_cost(rig, script):
    rig.upstream.play(script, FINE)
    assert (rig.chat().marks, [each.is_unbilled for each in rig.waits]) == ([None, None], [True])


def test_a_wait_ends_at_its_bound_with_the_upstreams_words(chat_rig):
    rig = chat_rig(upstream_wait=0.2)
    rig.upstream.answer(lambda body: refusal(429, "Slow down."))
    failure = rig.chat()
    assert (failure.kind, failure.code, bool(rig.waits)) == ("declined", "rate_limit_exceeded", True)
    assert failure.message == "The upstream answered 429, and a request waits at most 0.2 s: Slow down."


def keep_alives(event):
    return (time.sleep(0.01) or event for _ in itertools.count())


@pytest.mark.parametrize(
    "script",
    [[], [WAIT], 504, [{"error": {"message": "Broken."}}], keep_alives(b": ping\n\n"), keep_alives(deltas("")[0])],
    ids=range(6),
)
def test_a_call_that_may_have_been_billed_is_not_made_again(chat_rig, script):
    rig = chat_rig(upstream_timeout=0.3)
    rig.upstream.play(script, FINE)
    failure = rig.chat()
    assert (failure.kind, failure.is_unbilled, rig.waits) == ("final", False, [])
    assert "not made again" in failure.message


def test_silence_is_not_a_stall(chat_rig):
    rig = chat_rig(stall_seconds=0.01)
    rig.upstream.answer(lambda body: time.sleep(0.2) or FINE)
    assert (rig.chat().finish_reason, len(rig.upstream.bodies)) == ("stop", 1)


def test_a_request_whose_earlier_attempt_may_have_been_billed_is_not_sent(rig):
    request = EngineRequest("a/2", [], SamplingParams(forwarded={"messages": []}), may_be_billed=True)
    assert (rig.engine.add(request).kind, len(rig.engine)) == ("final", 0)


@pytest.mark.parametrize(("status", "calls"), [(429, 3), (402, 2)])
def test_one_choices_refusal_does_not_repeat_or_close_anothers_call(rig, status, calls):
    is_refused = threading.Event()

    def silent_at_first():
        is_refused.wait()
        yield from FINE

    scripts = {0: [silent_at_first()], 1: [refusal(status), FINE]}
    rig.upstream.answer(lambda body: scripts[body["seed"]].pop(0))
    rig.add("both", n=2, forwarded={"messages": [], "seed": 0})
    rig.until(lambda: rig.engine.fault or rig.outputs)
    is_refused.set()
    rig.until(lambda: not len(rig.engine))
    assert (len(rig.upstream.bodies), rig.waits) == (calls, [])
    assert [rig.outputs["both", index].prompt_tokens for index in range(2)] == [11, 11 * (status == 429)]
    assert [(each.kind, each.is_unbilled) for each in rig.failures.values()] == [("final", False)] * (status == 402)


def test_https_goes_through_the_proxy_that_the_environment_names(chat_rig, stack, monkeypatch):
    class Refusing(socketserver.StreamRequestHandler):
        def handle(self):
            asked.append(b"".join(iter(self.rfile.readline, b"\r\n")))
            self.wfile.write(b"HTTP/1.1 403 No\r\n\r\n")

    asked, proxy = [], stack.enter_context(socketserver.TCPServer(("127.0.0.1", 0), Refusing))
    threading.Thread(target=proxy.serve_forever, args=[0.01], daemon=True).start()
    stack.callback(proxy.shutdown)
    host = f"127.0.0.1:{proxy.server_address[1]}"
    for name, value in {"https_proxy": f"ana:secret@{host}", "http_proxy": host, "no_proxy": "inner.test"}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ModelError, match=r"could not be reached \(its proxy answered 403\)"):
        chat_rig(upstream=f"https://{host}/v1")
    [head] = asked
    assert head.startswith(f"CONNECT {host} ".encode()) and b"Proxy-Authorization" in head and b"Bearer" not in head
    assert [Address(url).proxy for url in ("https://inner.test", "http://localhost:11434")] == [None, None]
