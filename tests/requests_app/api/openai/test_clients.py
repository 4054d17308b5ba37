"""Real client libraries, and the manual's examples, against a real server."""

import asyncio
import subprocess
from typing import Literal

import openai
import pytest
from pydantic import BaseModel

from benchmarks.models import SMOL
from tests.harness.site import HELLO, examples

pytestmark = pytest.mark.real_model
NPM_OPENAI = "openai@6.49.0"


class Weather(BaseModel):
    """Gives the weather in a city."""

    city: Literal["Paris", "Rome"]
    is_tomorrow: bool


@pytest.fixture
def environment(site, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", f"{site.url}/v1")
    monkeypatch.setenv("OPENAI_API_KEY", site.ana.key)
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture
def client(environment):
    return openai.OpenAI(_strict_response_validation=True)


def test_chat_is_parsed_and_streamed_with_tools_and_a_result_goes_back(client):
    asked = {"model": SMOL, "messages": HELLO, "temperature": 0}
    assert isinstance(
        client.chat.completions.parse(**asked, response_format=Weather).choices[0].message.parsed, Weather
    )

    tools = {"tools": [openai.pydantic_function_tool(Weather)], "parallel_tool_calls": False}
    with openai.OpenAI().chat.completions.stream(**asked, **tools, tool_choice="required") as stream:
        [done] = [event for event in stream if event.type == "tool_calls.function.arguments.done"]
        message = stream.get_final_completion().choices[0].message
    assert isinstance(done.parsed_arguments, Weather)
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "Sunny"}
    asked["messages"] = [*HELLO, message.to_dict(), result]
    [choice] = client.chat.completions.create(**asked, **tools, max_tokens=5, logprobs=True, top_logprobs=2).choices
    assert "".join(entry.token for entry in choice.logprobs.content) == choice.message.content != ""
    assert all(entry.logprob == entry.top_logprobs[0].logprob for entry in choice.logprobs.content)


@pytest.mark.slow
def test_responses_are_parsed_streamed_and_retrieved_by_the_async_client(environment):
    async def use():
        async with openai.AsyncOpenAI(_strict_response_validation=True) as client:
            asked = {"model": SMOL, "input": "Is it warm in Rome?", "temperature": 0}
            parsed = await client.responses.parse(**asked, text_format=Weather)
            assert isinstance(parsed.output_parsed, Weather)
            assert (await client.responses.retrieve(parsed.id)).output_text == parsed.output_text

            tools = {"tools": [openai.pydantic_function_tool(Weather)], "parallel_tool_calls": False}
            async with client.responses.stream(**asked, **tools, tool_choice="required") as stream:
                [call] = (await stream.get_final_response()).output
            assert isinstance(call.parsed_arguments, Weather)

            async with client.responses.stream(**asked, text_format=Weather, top_logprobs=1) as stream:
                deltas = [event.delta async for event in stream if event.type == "response.output_text.delta"]
            chat = await client.chat.completions.parse(model=SMOL, messages=HELLO, response_format=Weather)
            assert ("".join(deltas), type(chat.choices[0].message.parsed)) == (parsed.output_text, Weather)

    asyncio.run(use())


@pytest.mark.parametrize("use_responses_api", [False, True])
@pytest.mark.slow
def test_langchain_binds_tools_structures_output_and_streams(environment, use_responses_api):
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(model=SMOL, temperature=0, max_tokens=60, stream_usage=True, use_responses_api=use_responses_api)
    [call] = model.bind_tools([Weather], tool_choice="Weather").invoke("Is it warm in Rome?").tool_calls
    Weather(**call["args"])
    for method in "json_schema", "function_calling":
        assert isinstance(model.with_structured_output(Weather, method=method).invoke("Rome, today"), Weather)
    first, *rest = model.stream("What is the capital of France?")
    whole = sum(rest, first)
    assert "Paris" in whole.text and whole.usage_metadata["output_tokens"] > 1


def test_the_python_examples_run(environment, capsys):
    names = {}
    for example in examples("python"):
        exec(example, names)
        assert capsys.readouterr().out.strip(), example


@pytest.mark.needs("curl")
def test_the_curl_examples_run(environment):
    for example in (each for each in examples("sh") if each.startswith("curl")):
        done = subprocess.run(example, shell=True, capture_output=True, text=True, check=True)
        assert done.stdout and '"error": {' not in done.stdout, example


@pytest.mark.slow
@pytest.mark.needs("npm", "node")
def test_the_node_example_runs(environment, tmp_path):
    subprocess.run(["npm", "install", "--no-audit", "--prefix", tmp_path, NPM_OPENAI], check=True, capture_output=True)
    [example] = examples("js")
    done = subprocess.run(["node", "--input-type=module"], input=example, cwd=tmp_path, capture_output=True, text=True)
    assert "Paris" in done.stdout, done.stderr
