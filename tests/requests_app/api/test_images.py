"""Images for a model of Reins' own engine, in each API: what the model gets, what is stored, and when that goes."""

import base64
import hashlib
import json
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from itertools import count

import anthropic
import pytest
from PIL import Image

from benchmarks import fake
from benchmarks.vision import as_file, data_url, picture
from requests_app.core import limits
from tests.harness import batches
from tests.harness.fixtures import shared_site
from tests.harness.site import ENDLESS, until

pytestmark = pytest.mark.both_databases
MODEL, CHAT, TOKENS = "tests/fake-vision", "/v1/chat/completions", 40
GREEDY = {"temperature": 0, "max_tokens": 8}
_seeds = count()


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    variables = fake.variables() | {"REINS_IMAGE_NETWORKS": "127.0.0.1/32"}
    with shared_site(tmp_path_factory.mktemp("images"), MODEL, **variables) as site:
        yield site
        assert "Traceback" not in site.log


@pytest.fixture
def png():
    return as_file(picture(next(_seeds), 60, 40))


def showing(*urls):
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": "What is it?"}]}]


def chat(client, *urls, **more):
    return client.post(CHAT, json=GREEDY | {"messages": showing(*urls)} | more)


def said(reply):
    return reply.json()["choices"][0]["message"]["content"]


def as_input(url):
    return [
        {
            "role": "user",
            "content": [{"type": "input_image", "image_url": url}, {"type": "input_text", "text": "What is it?"}],
        }
    ]


def address(data):
    return f"/api/images/{hashlib.sha256(data).hexdigest()}"


def copies(site, data):
    """How many rows of images have it, and how many bodies and passages have its base64."""
    start = base64.b64encode(data).decode()[:200]
    texts = site.query("SELECT input, prompts, conversation FROM requests_app_body") + site.query(
        "SELECT messages FROM requests_app_passage"
    )
    [[rows]] = site.query(f"SELECT count(*) FROM requests_app_image WHERE digest = '{address(data)[-64:]}'")
    return rows, sum(start in (text or "") for row in texts for text in row)


def test_every_api_gives_the_model_the_same_prompt_and_the_image_is_stored_once(site, png):
    url, reply = data_url(png), chat(site.ana, data_url(png))
    expected = said(reply), reply.json()["usage"]["prompt_tokens"]
    assert expected[1] > chat(site.ana).json()["usage"]["prompt_tokens"] + TOKENS
    assert said(chat(site.ana, data_url(as_file(picture(1001, 60, 40))))) != expected[0]

    response = site.ben.openai().responses.create(model=MODEL, input=as_input(url), temperature=0, max_output_tokens=8)
    assert (response.output_text, response.usage.input_tokens) == expected
    block = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}}
    sent = {"model": MODEL, "messages": [{"role": "user", "content": [block, {"type": "text", "text": "What is it?"}]}]}
    with anthropic.Anthropic(base_url=site.url, api_key=site.ana.key) as client:
        assert (
            client.messages.create(**sent, max_tokens=8, extra_body={"temperature": 0}).content[0].text == expected[0]
        )
        assert client.messages.count_tokens(**sent).input_tokens == expected[1]
    assert site.ana.post("/tokenize", json={"messages": showing(url)}).json()["count"] == expected[1]
    _, output, _ = batches.results(site.ana, batches.start(site.ana, [GREEDY | {"messages": showing(url)}], CHAT))
    assert output["line-0"]["response"]["body"]["choices"][0]["message"]["content"] == expected[0]
    assert copies(site, png) == (1, 0)


def test_ollamas_images_are_seen_stored_and_shown_like_any_other(site, png):
    client, options = site.ana.ollama(), {"temperature": 0, "num_predict": 8}
    assert "vision" in client.show(MODEL).capabilities
    chatted = client.chat(MODEL, [{"role": "user", "content": "What is it?", "images": [png]}], options=options)
    generated = client.generate(MODEL, "What is it?", images=[png], options=options)
    with site.admin() as browser:
        for row in site.ana.rows(page_size=2):
            assert f'src="{address(png)}' in browser.get(f"/admin/requests_app/request/{row['id']}/change/").text
    assert chatted.message.content == generated.response == said(chat(site.ana, data_url(png)))
    assert copies(site, png) == (1, 0)


def test_a_screenshot_in_a_tools_result_reaches_the_model_and_shows_in_the_console(site, png):
    def read(data):
        block = {
            "type": "image",
            "source": {"type": "base64", "media_type": "image/png", "data": base64.b64encode(data).decode()},
        }
        messages = [
            {"role": "user", "content": "Look at shot.png"},
            {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "Read", "input": {}}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": [block]}]},
        ]
        return site.ana.post("/v1/messages", json=GREEDY | {"messages": messages}).raise_for_status().json()

    reply = read(png)
    assert reply["content"] != read(as_file(picture(1002, 60, 40)))["content"]
    with site.admin() as browser:
        assert f'<img src="{address(png)}"' in browser.get(f"/admin/requests_app/request/{reply['id']}/change/").text
        assert browser.get(address(png)).content == png


def test_only_its_sender_can_read_it_or_send_it_by_its_address(site, png):
    reply = chat(site.ana, data_url(png))
    assert site.ana.record(reply.json()["id"])["input"]["messages"] == showing(address(png))
    assert site.ana.get(address(png)).content == png and said(chat(site.ana, address(png))) == said(reply)
    assert (site.ben.get(address(png)).status_code, chat(site.ben, address(png)).status_code) == (404, 400)
    assert chat(site.ben, data_url(png)).json()["usage"]["prompt_tokens_details"]["cached_tokens"] < TOKENS


def test_a_fetched_image_survives_a_crash_without_its_server(site, png, tmp_path):
    (tmp_path / "cat").write_bytes(png)
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        body = ENDLESS | {"messages": showing(url := f"http://127.0.0.1:{server.server_port}/cat"), "temperature": 0}
        running = site.ana.post("/api/requests/", json=body).json()["id"]
        server.shutdown()
    site.ana.grows(running)
    site.child("engine").kill()
    site.ana.grows(running, attempts=2, by=10)
    site.ana.abort(running)
    record = site.ana.record(running)
    assert record["input"]["messages"] == showing(f"{address(png)}?from={url}")
    assert record["choices"][0]["text"] == said(
        chat(site.ana, data_url(png), max_tokens=record["completion_tokens"], ignore_eos=True)
    )


def test_it_stays_for_a_later_turn_and_goes_with_the_last_text_that_has_it(site, png):
    responses = site.ana.openai().responses
    first = responses.create(model=MODEL, input=as_input(data_url(png)), max_output_tokens=2)
    second = responses.create(model=MODEL, input="And?", previous_response_id=first.id, max_output_tokens=2)
    responses.delete(first.id)
    third = responses.create(model=MODEL, input="More?", previous_response_id=second.id, max_output_tokens=2)
    assert third.usage.input_tokens > second.usage.input_tokens > first.usage.input_tokens > TOKENS
    assert copies(site, png) == (1, 0)
    responses.delete(second.id)
    responses.delete(third.id)
    assert copies(site, png) == (0, 0)


def test_store_false_and_an_erasure_remove_it_but_not_another_persons_copy(site, png):
    unstored = as_file(picture(1003, 60, 40))
    chat(site.ana, data_url(unstored), store=False).raise_for_status()
    until(lambda: copies(site, unstored) == (0, 0))

    responses = site.ana.openai().responses
    first = responses.create(model=MODEL, input=as_input(data_url(png)), max_output_tokens=2, user="dee")
    responses.create(model=MODEL, input="And?", previous_response_id=first.id, max_output_tokens=2)
    chat(site.ben, data_url(png), user="eve").raise_for_status()
    site.operator.post("/api/erase/", json={"end_user": "dee"}).raise_for_status()
    assert (site.ana.get(address(png)).status_code, site.ben.get(address(png)).status_code) == (404, 200)
    site.operator.post("/api/erase/", json={"end_user": "eve"}).raise_for_status()
    assert copies(site, png) == (0, 0)


def _rotated_jpeg():
    exif = Image.Exif()
    exif[0x0112] = 6
    return as_file(picture(1, 60, 40), "JPEG", exif=exif)


@pytest.mark.parametrize(
    "make", [_rotated_jpeg, lambda: as_file(Image.new("LA", (9, 9))), lambda: as_file(picture(1, 9, 9), "WEBP")]
)
def test_files_as_people_have_them_are_taken_whatever_type_they_claim(site, make):
    wrapped = base64.encodebytes(data := make()).decode().rstrip("=\n")
    assert said(chat(site.ana, f"data:application/octet-stream;base64,{wrapped}")) == said(
        chat(site.ana, data_url(data))
    )


@pytest.mark.parametrize(
    ("urls", "cause"),
    [
        (lambda png: [data_url(png)] * (limits.IMAGES + 1), f"at most {limits.IMAGES} images"),
        (lambda png: [data_url(as_file(Image.new("1", (9000, 9000))))], f"limit is {limits.IMAGE_PIXELS} pixels"),
        (lambda png: [data_url(png + bytes(limits.IMAGE_BYTES))], f"limit is {limits.IMAGE_BYTES} bytes"),
        (lambda png: [data_url(png[:-30])], "damaged or cut short"),
        (lambda png: [data_url(b"<svg/>")], "not a JPEG, PNG, WebP or GIF"),
        (lambda png: ["data:image/png;base64,é"], "not valid base64"),
        (lambda png: ["data:image/png,abc"], "must be in base64"),
    ],
)
def test_a_bad_image_is_refused_with_the_limit_or_the_cause(site, png, urls, cause):
    reply = site.ana.post(CHAT, content=json.dumps({"messages": showing(*urls(png))}))
    assert reply.status_code == 400 and cause in (error := reply.json()["error"])["message"]
    assert error["param"].startswith("messages[0].content[") and copies(site, png)[0] == 0
