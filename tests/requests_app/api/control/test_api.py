"""Access, listing, models, engines, health and CORS."""

from urllib.parse import quote

import httpx
import pytest

from tests.harness.site import FAKE_MODEL, unique

ORIGIN = {"Origin": "https://app.example"}


@pytest.fixture
def stranger(site):
    with httpx.Client(base_url=site.url, trust_env=False) as client:
        yield client


@pytest.mark.parametrize("headers", [{}, {"Authorization": "Bearer wrong"}, {"Authorization": "Basic YTpi"}], ids=str)
def test_every_route_but_health_needs_a_key(site, stranger, headers):
    newest = site.operator.rows(page_size=1)
    posts = [
        "/v1/chat/completions",
        "/v1/completions",
        "/v1/abort_requests",
        "/api/requests/",
        "/api/requests/a/abort/",
    ]
    gets = ["/v1/models", "/v1/models/a", "/api/requests/", "/api/requests/a/", "/api/engines/"]
    replies = [stranger.post(path, json={}, headers=headers) for path in posts]
    replies += [stranger.get(path, headers=headers) for path in gets]
    assert {(reply.status_code, reply.json()["error"]["code"]) for reply in replies} == {(401, "invalid_api_key")}
    assert {stranger.get(path).status_code for path in ("/health", "/health/live")} == {200}
    assert site.operator.rows(page_size=1) == newest


def test_a_staff_login_works_and_keeps_its_csrf_check(site):
    body = {"prompt": "a", "max_tokens": 1}
    with site.admin() as browser:
        assert browser.get("/api/engines/").status_code == 200
        for path in ("/v1/completions", "/api/requests/", "/v1/abort_requests"):
            refused = browser.post(path, json=body)
            assert (refused.status_code, "CSRF" in refused.json()["error"]["message"]) == (403, True)
        token = {"X-CSRFToken": browser.cookies["reins_csrftoken"]}
        assert browser.post("/v1/completions", json=body, headers=token).status_code == 200


def test_only_operators_see_engines_and_other_peoples_requests(site, ana):
    request_id, olga = ana.start_endless(), site.new_user("olga", "--operator")
    assert ana.get("/api/engines/").status_code == 403
    [engine] = olga.get("/api/engines/").json()["results"]
    assert " ".join(engine) == "id model weights device state host pid sequences kv_tokens_used kv_tokens_total error"
    assert (engine["model"], engine["state"], engine["pid"]) == (FAKE_MODEL, "ready", site.child("engine").pid)
    assert olga.post(f"/api/requests/{request_id}/abort/").json()["aborted_by"] == "olga"


def test_models_are_listed_and_found_by_an_id_with_a_slash(ana):
    assert [model.id for model in ana.openai().models.list()] == [FAKE_MODEL]
    assert {ana.get(f"/v1/models/{name}").json()["id"] for name in (FAKE_MODEL, quote(FAKE_MODEL, safe=""))} == {
        FAKE_MODEL
    }
    assert ana.get("/v1/models/other").json()["error"]["code"] == "model_not_found"


@pytest.mark.both_databases
def test_the_list_is_newest_first_paged_and_without_texts(ana):
    label = unique()
    ids = [ana.background(max_tokens=1, request_id=label) for _ in range(5)]
    pages = [ana.get("/api/requests/", params={"label": label, "page_size": 2}).json()]
    ana.background(max_tokens=1, request_id=label)
    while pages[-1]["next"]:
        pages.append(ana.get(pages[-1]["next"]).json())
    assert [[row["id"] for row in page["results"]] for page in pages] == [ids[:2:-1], ids[2:0:-1], ids[:1]]
    assert [row["id"] for row in ana.get(pages[2]["previous"]).json()["results"]] == ids[2:0:-1]
    assert not {"input", "choices"} & pages[0]["results"][0].keys()


@pytest.mark.both_databases
def test_each_filter_narrows_the_list(site, ana):
    label = unique()
    first = ana.ended(ana.background(max_tokens=1, request_id=label, user="visitor"))
    second = site.ben.post(f"/api/requests/{site.ben.start_endless(request_id=label)}/abort/").json()
    for filters, expected in [
        ({"status": "completed"}, [first]),
        ({"user": "ben"}, [second]),
        ({"key": first["key"]}, [first]),
        ({"end_user": "visitor"}, [first]),
        ({"abort_reason": "requested"}, [second]),
        ({"model": FAKE_MODEL}, [second, first]),
        ({"model": "other"}, []),
        ({"created_after": second["created_at"]}, [second]),
        ({"created_before": second["created_at"]}, [first]),
        ({"created_after": "2020-01-01"}, [second, first]),
    ]:
        assert [row["id"] for row in site.operator.rows(label=label, **filters)] == [r["id"] for r in expected], filters


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("status", "done"),
        ("created_after", "yesterday"),
        ("created_before", "0001-01-01T00:00+10:00"),
        ("page_size", "0"),
        ("page_size", "many"),
        ("cursor", "nonsense"),
        ("cursor", "cD1hYmM="),
    ],
)
def test_a_bad_filter_is_named(ana, name, value):
    reply = ana.get("/api/requests/", params={name: value})
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, name)


def test_a_preflight_needs_no_key_and_allows_the_headers_asked_for(stranger):
    asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization,x-stainless-os"}
    allowed = stranger.options("/v1/chat/completions", headers=ORIGIN | asking)
    assert (allowed.status_code, allowed.headers["Access-Control-Allow-Origin"]) == (200, ORIGIN["Origin"])
    assert allowed.headers["Access-Control-Allow-Headers"] == "authorization,x-stainless-os"
    assert "Access-Control-Allow-Credentials" not in allowed.headers
    other = stranger.options("/v1/chat/completions", headers={"Origin": "https://other.example"} | asking)
    assert "Access-Control-Allow-Origin" not in other.headers


def test_a_browser_can_read_the_headers_of_an_error(stranger):
    reply = stranger.post("/v1/completions", headers=ORIGIN)
    assert reply.headers["Access-Control-Expose-Headers"] == "X-Request-Id, Retry-After, X-Should-Retry"
