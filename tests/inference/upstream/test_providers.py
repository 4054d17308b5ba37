"""What each provider is sent, and what is learnt from its refusals."""

import json
import struct

import pytest

from inference.interface.errors import ModelError
from inference.upstream.address import Address
from inference.upstream.chat import providers
from tests.harness import scripted_providers as scripted
from tests.harness.scripted_providers import ANSWER, ARGUMENTS, CHAT_PROVIDERS, THOUGHT
from tests.harness.scripted_upstream import WAIT, deltas, end_chat, refusal
from tests.harness.site import HELLO

TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}]
ON, OFF = {"enabled": True}, {"enabled": False}
AGENT = {"may_omit_hints": True}
FINE = [*deltas("Hi"), *end_chat()]
CALL = {"id": "call_" + "0" * 24, "type": "function", "function": {"name": "weather", "arguments": ARGUMENTS}}
LOOP = [
    *HELLO,
    {"role": "assistant", "content": None, "reasoning_content": THOUGHT, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": CALL["id"], "content": "Cold."},
]


@pytest.fixture(params=["known", "unknown"])
def rig_at(request, chat_rig, monkeypatch):
    """The provider is at its own address, or at one that says nothing of it, such as a proxy's."""

    def make(provider):
        known = next((each for each in providers.PROVIDERS if each.name == provider.name), None)
        if request.param == "known":
            monkeypatch.setattr(providers, "at", lambda address: known)
        elif provider is not scripted.Azure:
            monkeypatch.setattr(providers, "at", lambda address: None)
            monkeypatch.setattr(providers, "owning", lambda owners: None)
        return chat_rig(provider)

    return make


def billed(output):
    assert not output.is_estimate
    return output.prompt_tokens, output.cached_tokens, output.token_count


@pytest.mark.parametrize("provider", CHAT_PROVIDERS, ids=lambda each: each.name)
def test_a_provider_hears_whether_to_think_refuses_nothing_twice_and_is_counted_as_it_bills(rig_at, provider):
    rig, refusals = rig_at(provider), []
    for _ in range(2):
        for thinking in ON, OFF, ON | {"effort": "xhigh"}, ON | {"budget": 4000}:
            output = rig.chat(thinking=thinking, tools=TOOLS, params={"max_tokens": 3000})
            assert output.marks[-1]["calls"][0]["arguments"] == ARGUMENTS
            assert (bool(rig.upstream.bills[-1].reasoning), billed(output)) == (
                thinking["enabled"],
                rig.upstream.bills[-1][:3],
            )
        output = rig.chat(LOOP, thinking=OFF, tools=TOOLS)
        assert ("".join(output.texts), billed(output)) == (ANSWER, rig.upstream.bills[-1][:3])
        refusals.append(len(rig.upstream.refusals))
    assert refusals[0] == refusals[1] and len(rig.upstream.bills) == 10


@pytest.mark.parametrize(
    ("provider", "field"),
    [
        *((each, "reasoning_content") for each in (scripted.DeepSeek, scripted.Moonshot, scripted.XAi)),
        *((each, "reasoning") for each in (scripted.Groq, scripted.Cerebras)),
        (scripted.Ollama, "thinking"),
    ],
)
def test_earlier_reasoning_goes_back_in_the_field_that_the_provider_reads(rig_at, provider, field):
    rig = rig_at(provider)
    assert rig.chat(LOOP).finish_reason == "stop"
    assert rig.upstream.bodies[0]["messages"][1][field] == THOUGHT


@pytest.mark.parametrize("provider", [scripted.DeepSeek, scripted.Moonshot, scripted.Gemini, scripted.Groq])
def test_a_turn_that_another_model_wrote_is_taken(rig_at, provider):
    turn = {"role": "assistant", "content": None, "tool_calls": [CALL], "reasoning_details": [{"type": "other"}]}
    assert rig_at(provider).chat([LOOP[0], turn, LOOP[2]]).finish_reason == "stop"


def test_an_agents_hints_are_left_out_once_refused_and_any_other_field_is_the_callers_error(rig_at):
    rig = rig_at(scripted.Mistral)
    hints = {"context_management": {}, "store": False, "user": "a"}
    for _ in range(2):
        assert rig.chat(**hints, seed=3, params=AGENT).omitted_fields == tuple(hints)
    assert rig.upstream.bodies[0]["random_seed"] == 3
    for demand in {"provider": {"zdr": True}}, {"store": True}, {"cache_salt": "mine"}:
        failure = rig.chat(**demand, params=AGENT)
        assert (failure.code, failure.is_unbilled, min(demand) in failure.message) == ("invalid_value", True, True)


@pytest.mark.parametrize("scope", ["ana", ""])
@pytest.mark.parametrize("field", ["cache_control", "prompt_cache_key", "user"])
def test_a_refused_hint_is_the_error_of_a_caller_who_chose_it(chat_rig, field, scope):
    rig, unknown = chat_rig(), (field, "cache_salt")
    rig.upstream.answer(lambda body: next((refusal(400, f"Unknown field '{n}'") for n in unknown if n in body), FINE))
    assert rig.chat(scope=scope, params=AGENT, **{field: "x"}).omitted_fields == (field,)
    assert field in rig.chat(scope=scope, **{field: "x"}).message
    assert rig.chat(scope=scope).omitted_fields == ()


@pytest.mark.parametrize("by_operator", [False, True])
def test_thinking_is_heard_beside_a_templates_other_arguments(chat_rig, by_operator):
    other = {"chat_template_kwargs": {"tone": "dry"}}
    rig = chat_rig(kind="vllm", extra_body=other if by_operator else None)
    rig.upstream.play(FINE)
    rig.chat(thinking=OFF, **{} if by_operator else other)
    sent = rig.upstream.bodies[0]["chat_template_kwargs"]
    assert sent == {"tone": "dry", "enable_thinking": False, "thinking": False}


@pytest.mark.parametrize(
    "refused", [refusal(403, "Your input was flagged."), refusal(400, "Bad value: 'Insufficient credits'.")]
)
def test_what_one_caller_writes_is_no_fault_of_the_upstream(chat_rig, refused):
    rig = chat_rig()
    rig.upstream.play(refused, refusal(400, "Insufficient credits."))
    assert rig.chat(service_tier="insufficient credits").is_unbilled and rig.engine.fault is None
    assert rig.chat().is_unbilled and "no balance" in rig.engine.fault


def test_counts_that_come_after_a_text_do_not_wait_for_the_next(chat_rig):
    rig = chat_rig()
    rig.upstream.play([*deltas("Hi"), {"usage": {"prompt_tokens": 500, "completion_tokens": 7}}, WAIT])
    rig.add("open", forwarded={"messages": HELLO})
    rig.until(lambda: getattr(rig.outputs.get(("open", 0)), "prompt_tokens", None))
    assert billed(rig.outputs["open", 0]) == (500, 0, 7)


def test_thinking_that_cannot_go_with_the_rest_of_a_call_is_an_error_and_teaches_nothing(chat_rig):
    rig = chat_rig(scripted.Anthropic)
    assert "`temperature` may only" in rig.chat(thinking=ON, temperature=0.5).message
    assert rig.chat(thinking=ON).token_count == 903


def test_a_refusal_that_only_quotes_a_caller_teaches_nothing(chat_rig):
    rig, name = chat_rig(), "x cache_salt stream_options"
    rig.upstream.answer(lambda body: refusal(400, f"Unknown parameter: '{name}'.") if name in body else FINE)
    assert rig.chat(**{name: 1}).code == "invalid_value"
    assert rig.chat().finish_reason == "stop" and rig.upstream.bodies[-1].keys() > {"cache_salt", "stream_options"}


@pytest.mark.parametrize("words", ["Unknown field {}", "Invalid argument: {}", "{}: Extra inputs are not permitted"])
@pytest.mark.parametrize("field", ["stream_options", "thinking"])
def test_only_the_field_that_a_refusal_names_is_left_out(chat_rig, field, words):
    rig = chat_rig()
    rig.upstream.answer(lambda body: refusal(400, words.format(field)) if field in body else FINE)
    assert rig.chat(thinking=ON).finish_reason == "stop"
    assert rig.upstream.bodies[0].keys() - rig.upstream.bodies[-1].keys() == {field}


def test_a_refusal_that_names_no_field_is_tried_without_reinss_own(chat_rig):
    rig = chat_rig()
    rig.upstream.answer(lambda body: refusal(422, "Extra inputs are not permitted") if "cache_salt" in body else FINE)
    assert [rig.chat().finish_reason for _ in range(2)] == ["stop"] * 2 and len(rig.upstream.bodies) == 3


@pytest.mark.parametrize(("kind", "is_hidden"), [("vllm", False), (None, True)])
def test_each_scope_has_its_salt_and_the_cached_count_is_hidden_unless_that_is_known_to_work(chat_rig, kind, is_hidden):
    rig = chat_rig(kind=kind)
    rig.upstream.answer(lambda body: [*deltas("Hi"), *end_chat(cached_tokens=8)])
    outputs = [rig.chat(scope=scope, **body) for scope in ("ana", "bo") for body in ({}, {}, {"cache_salt": "same"})]
    assert {(each.cached_tokens, each.hides_cached) for each in outputs} == {(8, is_hidden)}
    assert len({body["cache_salt"] for body in rig.upstream.bodies}) == 4
    assert not rig.chat(scope="").hides_cached and "cache_salt" not in rig.upstream.bodies[-1]


def test_a_callers_cache_key_is_passed_on_within_its_scope(rig_at):
    rig = rig_at(scripted.Provider)
    for scope, key in ("ana", "mine"), ("bo", "mine"), ("bo", "k" * 64):
        assert rig.chat(scope=scope, prompt_cache_key=key).hides_cached
    first, second, long = (body["prompt_cache_key"] for body in rig.upstream.bodies)
    assert first != second and first.endswith("mine") and second.endswith("mine") and len(long) == 64


def test_the_operators_fields_are_merged_into_every_call_and_are_never_left_out(chat_rig):
    rig = chat_rig(extra_body={"provider": {"order": ["a"], "zdr": True}, "user": "reins"})
    rig.upstream.play(FINE, refusal(400, "Unknown parameter: 'user'."))
    rig.chat(provider={"zdr": False, "sort": "price"})
    assert rig.upstream.bodies[0]["provider"] == {"order": ["a"], "zdr": True, "sort": "price"}
    assert (rig.chat().code, len(rig.upstream.bodies)) == ("invalid_value", 2)


def test_ollama_is_told_to_cut_nothing_and_only_the_operator_sets_its_options(chat_rig):
    rig, long = chat_rig(scripted.Ollama, extra_body={"options": {"num_ctx": 4096}}), "word " * 4200
    assert rig.chat([{"role": "user", "content": long}], truncate=True).code == "context_length_exceeded"
    assert rig.run(task="embed", forwarded={"input": ["short", long]}).code == "context_length_exceeded"
    assert rig.chat(options={"num_predict": -1}).code == "invalid_value"
    rig.chat(temperature=0, params={"max_tokens": 5})
    [body] = rig.upstream.bodies
    assert (body["options"], body["shift"]) == ({"num_ctx": 4096, "temperature": 0, "num_predict": 5}, False)


def test_voyage_embeds_and_reranks_and_cuts_nothing(rig_at):
    rig = rig_at(scripted.Voyage)
    output = rig.run(task="embed", forwarded={"input": ["a", "b"], "dimensions": 2})
    assert (output.vectors, output.prompt_tokens) == ([struct.pack("<2f", 1, 1)] * 2, 14)
    output = rig.run(task="rerank", forwarded={"query": "q", "documents": ["a", "b"]})
    assert (output.vectors, output.prompt_tokens) == ([struct.pack("<f", each) for each in (0, 1 / 8)], 14)
    assert rig.run(task="embed", forwarded={"input": ["word " * 200]}).code == "context_length_exceeded"


def test_tei_is_sent_texts_and_its_bare_list_is_read(chat_rig):
    rig, missing = chat_rig(), (422, [b"Failed to deserialize the JSON body: missing field `texts`"])
    scores = 200, [json.dumps([{"index": 1, "score": 0.5}, {"index": 0, "score": 0.25}]).encode()]
    rig.upstream.answer(lambda body: scores if "texts" in body else missing)
    output = rig.run(task="rerank", forwarded={"query": "q", "documents": ["a", "b"]})
    assert output.vectors == [struct.pack("<f", each) for each in (0.25, 0.5)]


@pytest.mark.parametrize("provider", [scripted.Anthropic, scripted.Provider])
def test_a_wrong_key_stops_the_start(chat_rig, provider):
    with pytest.raises(ModelError, match="does not accept the key"):
        chat_rig(provider, upstream_key="wrong")


def test_a_key_that_may_not_list_models_can_chat(chat_rig):
    class Restricted(scripted.Provider):
        def is_authorized(self, path, headers):
            return not path.endswith("/models")

    assert chat_rig(Restricted).chat().finish_reason == "stop"


def test_a_url_with_no_version_finds_routes_under_v1_too(chat_rig):
    class Unlisted(scripted.Provider):
        get = scripted.Azure.get

    assert [chat_rig(each, path="").chat().finish_reason for each in (scripted.Provider, Unlisted)] == ["stop"] * 2


@pytest.mark.parametrize(
    ("url", "name"),
    [
        ("https://api.openai.com/v1", "OpenAI"),
        ("https://api.openai.com.example.org/v1", None),
        ("https://example.org/api.x.ai/v1", None),
        ("https://team.openai.azure.com/openai/v1", "Azure"),
        ("https://example.org/models?a=b&api-version=1", "Azure"),
        ("https://dbc-1.cloud.databricks.com/serving-endpoints", "Databricks"),
        ("https://api.deepseek.com", "DeepSeek"),
        ("https://generativelanguage.googleapis.com/v1beta/openai/", "Gemini"),
    ],
)
def test_a_provider_is_known_by_its_address(url, name):
    assert getattr(providers.at(Address(url)), "name", None) == name
