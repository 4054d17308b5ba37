"""SmolVLM, served whole, gives transformers' greedy tokens."""

import pytest

from benchmarks.vision import SMOLVLM, as_file, data_url, picture
from tests.harness.site import Site, until

pytestmark = [pytest.mark.slow, pytest.mark.postgresql]
QUESTION, TOKENS = "Describe this image.", 24
# The first is cut into tiles, and the others have `detail: low`.
IMAGES = [(picture(0, 2000, 400), False), (picture(1, 300, 200), True), (picture(2, 200, 300), True)]


@pytest.fixture(scope="module")
def expected():
    from benchmarks.images import Reference

    reference = Reference(SMOLVLM)
    return [reference.generate([image], QUESTION, TOKENS, is_low)[0] for image, is_low in IMAGES]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with Site(tmp_path_factory.mktemp("smolvlm")) as site:
        yield site.serve(SMOLVLM, "--dtype=float32", "--max-sequences=8")  # so a step takes 264 tokens


def ask(site, image, is_low_detail, **more):
    source = {"url": data_url(as_file(image)), "detail": "low" if is_low_detail else "auto"}
    parts = [{"type": "image_url", "image_url": source}, {"type": "text", "text": QUESTION}]
    body = {
        "messages": [{"role": "user", "content": parts}],
        "temperature": 0,
        "max_tokens": TOKENS,
        "ignore_eos": True,
    }
    reply = site.operator.post(
        "/v1/chat/completions", json=body | {"return_token_ids": True} | more, timeout=600
    ).json()
    return (reply["prompt_token_ids"], reply["choices"][0]["token_ids"]), reply


def test_in_chunks_in_a_mixed_batch_and_then_alone_from_the_cache(site, expected, meanwhile):
    beside = site.operator.start_endless()
    assert [each.result()[0] for each in [meanwhile(ask, site, *image) for image in IMAGES]] == expected
    site.operator.abort(beside)
    found, reply = ask(site, *IMAGES[0])
    assert found == expected[0] and reply["usage"]["prompt_tokens_details"]["cached_tokens"] > 264


@pytest.mark.parametrize("fault", ["preemption", "crash"])
def test_after_its_cache_is_lost_midway(site, expected, meanwhile, fault):
    asked = meanwhile(ask, site, *IMAGES[1], request_id=fault, max_tokens=10 * TOKENS)
    until(lambda: site.query(f"SELECT 1 FROM requests_app_request WHERE label = '{fault}' AND completion_tokens > 0"))
    if fault == "crash":
        site.child("engine").kill()
    else:
        site.operator.post("/reset_prefix_cache").raise_for_status()
    (_, tokens), reply = asked.result()
    assert tokens[:TOKENS] == expected[1][1] and tokens == ask(site, *IMAGES[1], max_tokens=10 * TOKENS)[0][1]
    assert site.operator.record(reply["id"])["attempts"] == 1 + (fault == "crash")
