"""A front end has one key for many people, and names each call's person and chat in headers."""

import pytest

from tests.harness.site import HELLO, open_socket, unique, until

pytestmark = pytest.mark.both_databases
PERSON, CHAT = "X-OpenWebUI-User-Name", "X-OpenWebUI-Chat-Id"
BODIES = {
    "/v1/chat/completions": {"messages": HELLO, "max_tokens": 2},
    "/v1/responses": {"input": "Hi", "max_output_tokens": 2},
    "/v1/messages": {"messages": HELLO, "max_tokens": 2},
    "/api/chat": {"messages": HELLO, "options": {"num_predict": 2}},
}


@pytest.fixture(scope="module")
def web(fake_site):
    client = fake_site.another_web(REINS_END_USER_HEADER=PERSON, REINS_SESSION_HEADER=CHAT)
    yield client
    client.process.terminate()


def names(client, headers, path="/v1/chat/completions", **more):
    reply = client.post(path, json=BODIES[path] | more, headers=headers)
    record = client.record(reply.headers["X-Request-Id"])
    return record["end_user"], record["session"]


def test_a_persons_calls_are_billed_and_erased_together(site, web):
    person, other, chat = unique(), unique(), unique()
    assert {names(web, {PERSON: person, CHAT: chat}, path) for path in BODIES} == {(person, chat)}
    assert names(web, {PERSON: person}, temperature="hot") == (person, None)  # a refused call is theirs too
    names(web, {PERSON: other})
    until(lambda: [row["completion_tokens"] for row in web.usage(end_user=person)] == [2 * len(BODIES)])
    web.post("/api/erase/", json={"end_user": person}).raise_for_status()
    assert web.rows(end_user=person) == web.rows(session=chat) == [] and len(web.rows(end_user=other)) == 1


def test_a_person_reuses_only_their_own_cached_prefixes(site, web):
    def cached(person):
        reply = web.post("/v1/completions", json={"prompt": prompt, "max_tokens": 1}, headers={PERSON: person})
        return reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"] > 0

    prompt = unique() * 4
    assert [cached(person) for person in ("ida", "ida", "jo")] == [False, True, False]


def test_a_body_cannot_name_another_person_than_the_header(site, web):
    assert names(web, {PERSON: "Zo%C3%AB K"}, user="mallory") == ("Zoë K", None)
    assert names(web, {"X-Session-Id": "s"}, user="ida") == ("ida", "s")


def test_a_browser_token_keeps_its_own_end_user(site, web):
    token = web.post("/api/tokens/", json={"end_user": "ida"}).json()["token"]
    assert names(web, {"Authorization": f"Bearer {token}", PERSON: "mallory"}) == ("ida", None)


def test_a_websocket_takes_them_from_its_handshake(site, web):
    with open_socket(str(web.base_url), additional_headers=dict(web.headers) | {PERSON: "ida", CHAT: "c"}) as socket:
        record = web.record(socket.generate(prompt="Hi", max_tokens=1))
    assert (record["end_user"], record["session"]) == ("ida", "c")


def test_the_headers_mean_nothing_unless_they_are_configured(ana):
    assert names(ana, {PERSON: "ida", CHAT: "c"}) == (None, None)


@pytest.mark.parametrize("header", [PERSON, CHAT])
def test_a_name_that_is_too_long_is_refused(site, web, header):
    reply = web.post("/api/chat", json=BODIES["/api/chat"], headers={header: "n" * 1000})
    assert reply.status_code == 400 and header in reply.json()["error"]
