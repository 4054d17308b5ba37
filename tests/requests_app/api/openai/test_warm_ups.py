import pytest

from tests.harness.scripted_upstream import KEY, ScriptedUpstream, deltas, end_chat
from tests.harness.site import Site, post_events, unique

PATH = "/v1/responses"


@pytest.mark.slow
@pytest.mark.real_model
def test_a_warm_up_puts_its_instructions_in_the_cache_and_adds_no_message(ana):
    body = {"instructions": f"Remember {unique()}. " * 5, "temperature": 0, "max_output_tokens": 4}
    warm = ana.post(PATH, json=body | {"generate": False, "min_tokens": 2}).json()
    assert (warm["status"], warm["output"], warm["usage"]["output_tokens"]) == ("completed", [], 0)
    continued = ana.post(PATH, json=body | {"input": "Hi", "previous_response_id": warm["id"]}).json()["usage"]
    assert continued["input_tokens_details"]["cached_tokens"] > warm["usage"]["input_tokens"] / 2
    assert continued["input_tokens"] == ana.post(PATH, json=body | {"input": "Hi"}).json()["usage"]["input_tokens"]


@pytest.mark.slow
def test_a_chat_upstream_is_asked_for_one_token_which_no_event_shows(tmp_path):
    upstream = ScriptedUpstream()
    with Site(tmp_path, THEIR_KEY=KEY) as site:
        site.serve_config(
            {"model": "m", "upstream": upstream.url, "upstream_api": "chat", "upstream_key_env": "THEIR_KEY"}
        )
        upstream.play([*deltas("Hello"), *end_chat("length", completion_tokens=1)])
        seen = post_events(site.operator, PATH, {"input": "Hi", "generate": False})
    upstream.shutdown()
    assert [body["max_tokens"] for body in upstream.bodies] == [1]
    assert [event["type"] for event in seen] == ["response.created", "response.in_progress", "response.completed"]
