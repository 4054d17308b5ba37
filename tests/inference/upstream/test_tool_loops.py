"""A tool loop with thinking, from OpenAI's and Anthropic's clients, to each provider and to two real servers."""

import json
from contextlib import ExitStack
from decimal import Decimal

import pytest

from tests.harness import thinker
from tests.harness.llama import Llama
from tests.harness.ollama import Ollama
from tests.harness.scripted_providers import ANSWER, ARGUMENTS, CHAT_PROVIDERS, THOUGHT, Anthropic, Voyage
from tests.harness.scripted_upstream import KEY
from tests.harness.site import Site

pytestmark = pytest.mark.slow

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "weather", "description": "The weather in a city.", "parameters": SCHEMA}
QUESTION = {"role": "user", "content": "How is the weather in Oslo?"}
PRICE = {"input": 2, "cached_input": 1, "output": 10}


def by_chat(client, model, thinks):
    """Each of these runs the loop, and returns the first turn's thinking and arguments, and the second's answer."""
    options = {"model": model, "tools": [{"type": "function", "function": WEATHER}]}
    create, options["reasoning_effort"] = client.openai().chat.completions.create, "low" if thinks else "none"
    turn = create(messages=[QUESTION], **options).choices[0].message
    [call] = turn.tool_calls
    result = {"role": "tool", "tool_call_id": call.id, "content": "-5"}
    answer = create(messages=[QUESTION, turn, result], **options).choices[0].message.content
    return getattr(turn, "reasoning", None) or "", json.loads(call.function.arguments), answer


def by_responses(client, model, thinks):
    options = {"model": model, "tools": [{"type": "function"} | WEATHER], "store": False}
    responses, options["reasoning"] = client.openai().responses, {"effort": "medium" if thinks else "none"}
    first = responses.create(input=[QUESTION], include=["reasoning.encrypted_content"], **options).output
    result = {"type": "function_call_output", "call_id": first[-1].call_id, "output": "-5"}
    with responses.stream(input=[QUESTION, *first, result], **options) as stream:
        answer = stream.get_final_response().output_text
    thought = "".join(part.text for item in first if item.type == "reasoning" for part in item.content or ())
    return thought, json.loads(first[-1].arguments), answer


def by_messages(client, model, thinks):
    import anthropic

    messages = anthropic.Anthropic(base_url=str(client.base_url), api_key=client.key).messages
    options = {"model": model, "max_tokens": 3000, "tools": [{"name": "weather", "input_schema": SCHEMA}]}
    options["thinking"] = {"type": "enabled", "budget_tokens": 2000} if thinks else {"type": "disabled"}
    with messages.stream(messages=[QUESTION], **options) as stream:
        first = stream.get_final_message().content
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": first[-1].id, "content": "-5"}]}
    second = messages.create(messages=[QUESTION, {"role": "assistant", "content": first}, result], **options)
    return "".join(each.thinking for each in first if each.type == "thinking"), first[-1].input, second.content[-1].text


LOOPS = pytest.mark.parametrize("loop", [by_chat, by_responses, by_messages])


def serve(stack, folder, upstreams):
    site = stack.enter_context(Site(folder, THEIR_KEY=KEY))
    common = {"upstream_api": "chat", "upstream_key_env": "THEIR_KEY"}
    site.serve_config(*({"model": name, "upstream": url} | common for name, url in upstreams.items()))
    for name in upstreams:
        site.operator.post("/api/prices/", json={"model": name} | PRICE).raise_for_status()
    return site


def last_charges(site, count):
    """Oldest first. Each is the prompt, its cached part and the output, and its cost has been checked against them."""
    found = []
    for row in reversed(site.operator.rows()[:count]):
        prompt, cached, output = (row[f"{name}_tokens"] for name in ("prompt", "cached", "completion"))
        micros = (prompt - cached) * PRICE["input"] + cached * PRICE["cached_input"] + output * PRICE["output"]
        assert (Decimal(row["cost"]) * 10**6, row["counts_estimated"]) == (micros, False)
        found.append((prompt, cached, output))
    return found


@pytest.fixture(scope="module")
def hosted(tmp_path_factory):
    with ExitStack() as stack:
        servers = {each.name: stack.enter_context(each()) for each in (*CHAT_PROVIDERS, Voyage)}
        site = serve(stack, tmp_path_factory.mktemp("hosted"), {name: each.url for name, each in servers.items()})
        site.servers = servers
        yield site
        assert "Traceback" not in site.log


@LOOPS
@pytest.mark.parametrize("name", [each.name for each in CHAT_PROVIDERS])
def test_a_loop_runs_at_each_provider_and_is_charged_as_it_was_billed(hosted, name, loop):
    server = hosted.servers[name]
    billed_before, is_hidden = len(server.bills), name in ("OpenAI", "Azure", "Gemini", Anthropic.name)
    assert loop(hosted.operator, name, True) == ("" if is_hidden else THOUGHT, json.loads(ARGUMENTS), ANSWER)
    assert loop(hosted.operator, name, False) == ("", json.loads(ARGUMENTS), ANSWER)
    bills = server.bills[billed_before:]
    assert [bool(bill.reasoning) for bill in bills] == [True, True, False, False]
    assert last_charges(hosted, 4) == [bill[:3] for bill in bills]


def test_voyages_embeddings_and_scores_are_charged_as_they_were_billed(hosted):
    assert (
        len(hosted.operator.openai().embeddings.create(model="Voyage", input=["a"], dimensions=2).data[0].embedding)
        == 2
    )
    ranked = hosted.operator.post("/v1/rerank", json={"model": "Voyage", "query": "q", "documents": ["a", "b"]}).json()
    assert [each["index"] for each in ranked["results"]] == [1, 0]
    assert last_charges(hosted, 2) == [bill[:3] for bill in hosted.servers["Voyage"].bills]


@pytest.fixture(
    scope="module", params=[pytest.param(name, marks=pytest.mark.needs(name)) for name in ("ollama", "llama-server")]
)
def real(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("real")
    model = thinker.write(folder / "thinker.gguf")
    with ExitStack() as stack:
        if request.param == "ollama":
            server = stack.enter_context(Ollama(folder))
            server.create("thinker", model, template=thinker.GO)
            server.create("embedder", thinker.write(folder / "embedder.gguf", embeds=True))
        else:
            (server := Llama("--ctx-size", "4096", model=model)).start()
            stack.callback(server.process.kill)
        site = serve(stack, tmp_path_factory.mktemp("site"), dict.fromkeys(["thinker", "embedder"], server.url))
        site.server = server
        yield site


@LOOPS
def test_a_loop_runs_at_a_real_server_which_gets_the_thinking_back(real, loop):
    thought, *rest = loop(real.operator, "thinker", True)
    assert (thought.strip(), *rest) == (THOUGHT, json.loads(ARGUMENTS), ANSWER)
    assert loop(real.operator, "thinker", False) == ("", json.loads(ARGUMENTS), ANSWER)
    first, second, plain_first, plain_second = (prompt for prompt, _, _ in last_charges(real, 4))
    assert (second - first) - (plain_second - plain_first) > len(THOUGHT)  # a token is a byte of the prompt


def test_a_real_servers_own_counts_are_recorded(real):
    body = {"model": "thinker", "messages": [QUESTION], "tools": [{"type": "function", "function": WEATHER}]}
    direct, _ = (each.post("/v1/chat/completions", json=body).json() for each in (real.server.client, real.operator))
    [(prompt, _, output)] = last_charges(real, 1)
    assert (prompt, output) == (direct["usage"]["prompt_tokens"], direct["usage"]["completion_tokens"])


def test_a_real_server_cuts_no_prompt(real):
    long = "x" * 5000  # too few words for the counts alone to give a cut away
    messages = [{"role": "user", "content": long}, {"role": "assistant", "content": "Yes."}, QUESTION]
    replies = [real.operator.post("/v1/chat/completions", json={"model": "thinker", "messages": messages})]
    if isinstance(real.server, Ollama):
        replies.append(real.operator.post("/v1/embeddings", json={"model": "embedder", "input": ["short", long]}))
        assert real.operator.openai().embeddings.create(model="embedder", input="short").usage.prompt_tokens == 5
    assert {each.json()["error"]["code"] for each in replies} == {"context_length_exceeded"}
