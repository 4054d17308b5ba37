"""Single sign-on, against oidc-provider-mock on loopback."""

import threading
from operator import attrgetter
from types import SimpleNamespace

import httpx
import oidc_provider_mock
import pytest
from authlib.oauth2 import OAuth2Request
from joserfc import jwt
from joserfc.jwk import RSAKey
from oidc_provider_mock._app import OpenIDCode
from playwright.sync_api import expect
from werkzeug import Request, Response
from werkzeug.serving import make_server

from benchmarks.browser import chromium
from benchmarks.services import TIMEOUT, free_port
from tests.harness.site import Browser, Client, open_socket, unique, until

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")  # The mock uses old parts of Authlib.


def adapt_mock(patch):
    """The mock is built on Authlib's server, and uses names that Authlib 1.10 has replaced. Reins uses none of them."""
    for name in ("data", "redirect_uri"):
        patch.setattr(OAuth2Request, name, property(attrgetter(f"payload.{name}")), raising=False)
    replacements = {
        "get_client_claims": lambda self, client: {"iss": self.get_jwt_config(None)["iss"]},
        "resolve_client_private_key": lambda self, client: self.get_jwt_config(None)["key"],
    }
    for name, method in replacements.items():
        patch.setattr(OpenIDCode, name, method)


@pytest.fixture(scope="module")
def provider():
    """The mock. A test may set `before_token`, which is given the token request and may answer it instead."""
    app, provider = oidc_provider_mock.app(require_nonce=True), SimpleNamespace(before_token=None)

    def serve(environ, start):
        hook = environ["PATH_INFO"] == "/oauth2/token" and provider.before_token
        return ((hook and hook(Request(environ))) or app)(environ, start)

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AUTHLIB_INSECURE_TRANSPORT", "1")
        adapt_mock(patch)
        server = make_server("127.0.0.1", 0, serve, threaded=True)
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        provider.url = f"http://127.0.0.1:{server.server_port}"
        with httpx.Client(base_url=provider.url, trust_env=False, timeout=TIMEOUT) as provider.client:
            yield provider
        server.shutdown()


@pytest.fixture(scope="module")
def start_web(fake_site, provider):
    started = []

    def start(**variables):
        client = {"REINS_OIDC_CLIENT_ID": "reins", "REINS_OIDC_CLIENT_SECRET": "secret"}
        defaults = {"REINS_OIDC_ISSUER": f"{provider.url}/", "REINS_OIDC_GROUPS": "llm-admins=Operators"}
        started.append(fake_site.another_web(**client | defaults | variables))
        return started[-1]

    yield start
    for web in started:
        web.process.terminate()


@pytest.fixture(scope="module")
def web(start_web):
    return start_web(REINS_PATH_PREFIX="/llm")


@pytest.fixture
def browser(web, site):
    with Browser(base_url=f"{web.base_url}/llm", trust_env=False, timeout=TIMEOUT) as browser:
        yield browser


def new_person(provider, **claims):
    subject = unique()
    provider.client.put(f"/users/{subject}", json={"preferred_username": f"p{subject[:8]}"} | claims)
    return subject


def authorize(browser, provider, subject, **query):
    """Goes to the provider, and returns the URL that it sends the browser back to."""
    asked = browser.get("/account/sign-on/", params=query).headers["Location"]
    assert "code_challenge_method=S256" in asked
    return provider.client.post(asked, data={"sub": subject}).headers["Location"]


@pytest.mark.needs("chromium")
def test_a_person_signs_in_makes_a_key_sees_its_usage_and_revokes_it(web, provider, site):
    subject, root = new_person(provider, preferred_username="admin"), f"{web.base_url}/llm"
    with chromium() as browser, browser.new_context() as context:
        context.set_default_timeout(1000 * TIMEOUT)
        expect.set_options(timeout=1000 * TIMEOUT)
        # The mock's page links to a style sheet on the internet.
        context.route(lambda url: not url.startswith("http://127.0.0.1:"), lambda route: route.abort())
        page = context.new_page()

        def sign_on():
            page.goto(f"{root}/")
            page.get_by_role("link", name="Continue with single sign-on").click()
            page.get_by_placeholder("sub").fill(subject)
            page.get_by_role("button", name="Authorize").click()

        sign_on()
        page.wait_for_url(f"{root}/account/")
        expect(page.locator("#viewer strong")).to_contain_text("admin-")
        page.get_by_label("What it is for").fill("laptop")
        page.get_by_role("button", name="Make a key").dblclick()
        client = Client(site, page.locator("pre.secret").inner_text())
        assert client.post("/v1/completions", json={"prompt": "Hi", "max_tokens": 7, "ignore_eos": True}).is_success
        page.reload()
        expect(page.locator(".account").get_by_role("alert")).to_contain_text("no other was made")
        expect(page.locator("pre.secret")).to_have_count(0)
        expect(page.get_by_label("Usage").locator("tfoot td").nth(2)).to_have_text("7")
        page.once("dialog", lambda dialog: dialog.accept())
        page.get_by_role("button", name="Revoke laptop").click()
        expect(page.get_by_text("Revoked laptop")).to_be_visible()
        assert client.get("/v1/models").status_code == 401
        page.get_by_role("button", name="Log out").click()
        page.wait_for_url(f"{root}/admin/login/")

        provider.client.put(f"/users/{subject}", json={"groups": ["llm-admins"]})
        sign_on()
        page.wait_for_url(f"{root}/admin/")
    assert [entry["action"] for entry in site.operator.audit()[:4]] == [
        "sign_in",
        "key_revoke",
        "key_create",
        "sign_in",
    ]


def test_a_session_generates_only_while_the_claim_makes_its_user_staff(browser, provider, web):
    subject = new_person(provider, groups=["llm-admins"])

    def generate():
        headers = {"X-CSRFToken": browser.cookies["reins_csrftoken"]}
        bodies = {"/v1/completions": {"prompt": "Hi", "max_tokens": 1}, "/api/tokens/": {"end_user": "x"}}
        return [browser.post(path, json=body, headers=headers).status_code for path, body in bodies.items()]

    assert browser.get(authorize(browser, provider, subject, next="//example.com")).headers["Location"] == "/llm/admin/"
    assert generate() == [200, 201]
    provider.client.put(f"/users/{subject}", json={})
    assert browser.get(authorize(browser, provider, subject)).headers["Location"] == "/llm/account/"
    assert generate() == [401, 401]
    cookie = {"Cookie": f"reins_session={browser.cookies['reins_session']}"}
    with open_socket(str(web.base_url), additional_headers=cookie, origin=str(web.base_url)) as socket:
        socket.expect_refusal()


def test_a_callback_works_once_and_only_in_the_browser_that_started_it(browser, provider):
    callback, other_tab = (authorize(browser, provider, new_person(provider)) for _ in range(2))
    assert "not started in this browser" in httpx.get(callback, trust_env=False).text
    assert [browser.get(url).status_code for url in (callback, callback, other_tab)] == [302, 400, 302]


def test_the_providers_refusal_is_quoted_only_to_the_browser_that_asked(browser, provider):
    asked = httpx.URL(browser.get("/account/sign-on/").headers["Location"])
    denied = httpx.URL(provider.client.post(asked, data={"action": "deny"}).headers["Location"])
    pages = [browser.get(denied.copy_set_param("state", state)).text for state in ("other", asked.params["state"])]
    assert [("did not sign you in" in page, "denied the request" in page) for page in pages] == [
        (True, False),
        (True, True),
    ]


def test_a_disabled_user_cannot_sign_in(browser, provider, site):
    subject = new_person(provider, preferred_username=(name := unique()))
    assert browser.get(authorize(browser, provider, subject)).status_code == 302
    [(pk,)] = site.query(f"SELECT id FROM auth_user WHERE username = '{name}'")
    with site.admin() as admin:
        admin.submit(f"/admin/auth/user/{pk}/change/", username=name, date_joined_0="2020-01-01", date_joined_1="00:00")
    assert browser.get("/account/").status_code == 302
    assert "is disabled" in browser.get(authorize(browser, provider, subject)).text


def test_a_code_from_another_sign_on_is_refused(browser, provider):
    stolen, own = (httpx.URL(authorize(browser, provider, new_person(provider))) for _ in range(2))
    reply = browser.get(own.copy_set_param("code", stolen.params["code"]))
    assert (reply.status_code, "nonce" in reply.text, "reins_session" in browser.cookies) == (502, True, False)


def test_an_id_token_that_the_provider_did_not_sign_is_refused(browser, provider, monkeypatch):
    asked = httpx.URL(browser.get("/account/sign-on/").headers["Location"]).params
    claims = {"iss": provider.url, "sub": "x", "aud": "reins", "nonce": asked["nonce"], "iat": 1, "exp": 2**40}
    header = {"alg": "RS256", "kid": provider.client.get("/jwks").json()["keys"][0]["kid"]}
    token = jwt.encode(header, claims, RSAKey.generate_key(2048))
    body = f'{{"access_token": "a", "token_type": "Bearer", "id_token": "{token}"}}'
    monkeypatch.setattr(provider, "before_token", lambda request: Response(body, mimetype="application/json"))
    reply = browser.get(asked["redirect_uri"], params={"state": asked["state"], "code": "any"})
    assert (reply.status_code, "signature" in reply.text, "reins_session" in browser.cookies) == (502, True, False)


def test_a_provider_that_hangs_delays_no_other_page(browser, provider, web, monkeypatch, meanwhile):
    waiting, release = [], threading.Event()
    monkeypatch.setattr(provider, "before_token", lambda request: waiting.append(request) or (release.wait() and None))
    callbacks = [authorize(browser, provider, new_person(provider)) for _ in range(6)]
    replies = [
        meanwhile(httpx.get, url, cookies=browser.cookies, trust_env=False, timeout=TIMEOUT) for url in callbacks
    ]
    try:
        until(lambda: len(waiting) >= 4)
        assert browser.get("/admin/login/").status_code == 200
        assert web.post("/v1/completions", json={"prompt": "Hi", "max_tokens": 1}).status_code == 200
        assert not any(reply.done() for reply in replies)
    finally:
        release.set()
    assert [reply.result().status_code for reply in replies] == [302] * 6


@pytest.mark.slow
def test_a_provider_that_is_down_is_named_and_stops_nothing_else(start_web, site):
    web = start_web(REINS_OIDC_ISSUER=f"http://127.0.0.1:{free_port()}")
    reply = web.get("/account/sign-on/")
    assert (reply.status_code, "cannot be reached" in reply.text) == (502, True)
    with site.admin(base_url=web.base_url):
        pass


@pytest.mark.slow
def test_behind_tls_one_web_process_finishes_what_another_began(start_web, provider, site):
    first, second = (start_web(REINS_HTTPS="1", REINS_PATH_PREFIX="/llm") for _ in range(2))
    proxied = {"Host": "llm.example", "X-Forwarded-Proto": "https"}
    begun = first.get("/account/sign-on/", headers=proxied)
    assert {"Secure", "HttpOnly", "Path=/llm/account/sign-on/callback/"} <= set(begun.headers["Set-Cookie"].split("; "))
    back = httpx.URL(provider.client.post(begun.headers["Location"], data={"sub": unique()}).headers["Location"])
    assert str(back).startswith("https://llm.example/llm/account/sign-on/callback/?")
    cookie = {"Cookie": begun.headers["Set-Cookie"].partition(";")[0]}
    ended = second.get("/account/sign-on/callback/", params=back.params, headers=proxied | cookie)
    assert ended.headers["Location"] == "/llm/account/"
    assert "Max-Age=43200" in next(each for each in ended.headers.get_list("Set-Cookie") if "reins_session" in each)
