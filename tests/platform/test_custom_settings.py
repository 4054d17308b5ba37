"""DJANGO_SETTINGS_MODULE, as an operator uses it."""

import json
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.harness.site import ENDLESS, unique, until

START = "from reins.settings import *\n"
STAMPED = """
REINS_MAX_N = 2
REINS_MAX_BODY_BYTES = 5000
REINS_ALLOWED_HOSTS = ["127.0.0.1", "localhost"]
MIDDLEWARE += ["mine.stamp"]

def stamp(get_response):
    def middleware(request):
        response = get_response(request)
        response["X-Stamp"] = type(request.user).__name__
        return response
    return middleware
"""
ASYNC = """
import threading
from django.utils.decorators import async_only_middleware

MIDDLEWARE += ["mine.shout"]

@async_only_middleware
def shout(get_response):
    async def louder(events):
        async for data in events:
            yield data.replace(b"text_completion", b"TEXT_COMPLETION")

    async def middleware(request):
        response = await get_response(request)
        response["X-Stamp"] = f"{request.user} on {threading.current_thread().name}"
        if "shout" in request.GET:
            response.streaming_content = louder(response.streaming_content)
        if "remember" in request.GET:
            request.session["seen"] = True
        return response
    return middleware
"""


@pytest.fixture
def write(own_site, monkeypatch):
    """Writes the module into the current folder, and names it in the site's environment."""
    own_site.environment["DJANGO_SETTINGS_MODULE"] = "mine"
    monkeypatch.chdir(own_site.folder)
    return (own_site.folder / "mine.py").write_text


@pytest.mark.slow
def test_serve_and_its_children_obey_a_module_in_the_current_folder(own_site, write):
    write(START + STAMPED)
    client, label = own_site.serve_fake().operator, unique()
    assert "1 to 2" in client.post("/v1/completions", json={"prompt": "Once", "n": 3}).json()["error"]["message"]
    assert client.post("/v1/completions", json={"prompt": "x" * 5000}).status_code == 413
    for path in ("/v1/models", "/health", "/admin/login/", "/static/reins/reins.js"):
        assert "X-Stamp" in client.get(path).raise_for_status().headers
    elsewhere = [client.get(path, headers={"Host": "other"}).status_code for path in ("/v1/models", "/health")]
    assert elsewhere == [400, 200]
    with client.send_raw("/v1/completions", {"prompt": "Once", "request_id": label} | ENDLESS):
        left = client.generating(label)
    assert client.ended(left)["abort_reason"] == "disconnect"
    assert "holds a thread while it is open, because of the middleware mine.stamp" in own_site.log


@pytest.mark.slow
def test_asynchronous_middleware_sees_every_call_and_costs_none_a_thread(own_site, write):
    write(START + ASYNC)
    client, body = own_site.serve_fake().operator, {"prompt": "Once", "max_tokens": 30, "stream": True}
    plain, loud, kept = (client.post(f"/v1/completions?{query}", json=body) for query in ("", "shout", "remember"))
    assert plain.headers["X-Stamp"] == "AnonymousUser on MainThread"
    assert plain.text.endswith("[DONE]\n\n")
    assert loud.text.count("TEXT_COMPLETION") == loud.text.count('"object"') > 0
    assert "reins_session" in kept.headers["Set-Cookie"]
    client.cookies.clear()
    threads, label = own_site.child("web").num_threads(), unique()
    with ExitStack() as stack:
        for _ in range(40):
            stack.enter_context(client.send_raw("/v1/completions", {"prompt": "Once", "request_id": label} | ENDLESS))
        rows = until(lambda: len(found := client.rows(label=label)) == 40 and found)
        assert own_site.child("web").num_threads() < threads + 20
    assert client.ended(rows[0]["id"])["abort_reason"] == "disconnect"
    assert "WARNING" not in own_site.log


def test_other_settings_follow_those_that_it_sets_unless_it_sets_them_too(own_site, write):
    folder = own_site.folder / "other"
    (own_site.folder / "beside.py").write_text(
        f"""{START}
REINS_DATA_DIR = {str(folder)!r}
REINS_PATH_PREFIX = "llm/"
REINS_HTTPS = True
REINS_MAX_N *= 2
STATIC_URL = "/assets/"
DATABASES = {{"default": {{"ENGINE": "django.db.backends.sqlite3", "NAME": "own.db", "OPTIONS": {{"timeout": 3}}}}}}
"""
    )
    names = "SESSION_COOKIE_PATH, s.SECURE_SSL_REDIRECT, s.REINS_MAX_N, s.STATIC_URL, s.CHANNEL_LAYERS, s.DATABASES"
    script = f"import json; from django.conf import settings as s; print(json.dumps([s.{names}], default=str))"
    command = [sys.executable, Path(__file__).parents[2] / "manage.py", "shell", "-v0", "--settings=beside", "-c"]
    environment = own_site.environment | {"REDIS_URL": ""}
    *plain, layers, databases = json.loads(subprocess.check_output([*command, script], env=environment))
    assert plain == ["/llm/", True, 256, "/assets/"]
    assert layers["default"]["CONFIG"]["folder"] == str(folder / "sockets")
    options = databases["default"]["OPTIONS"]
    assert (databases["default"]["NAME"], options["timeout"], options["transaction_mode"]) == ("own.db", 3, "IMMEDIATE")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (None, "neither the current folder nor PYTHONPATH has such a module"),
        ("INSTALLED_APPS = ['blog']", "If it is another project's, unset the variable"),
        ("import no_such_library", "No module named 'no_such_library'"),
        (START + "REINS_MAX_NN = 3", "no such setting, and the nearest is REINS_MAX_N."),
        (START + "REINS_MAX_N = 'many'", "In mine: REINS_MAX_N must be a whole number"),
        (START + "DATABASES['default']['ENGINE'] = 'django.db.backends.mysql'", "must be SQLite or PostgreSQL"),
        (START + "DATABASES['default']['ATOMIC_REQUESTS'] = True", "may not set ATOMIC_REQUESTS"),
    ],
    ids=["missing", "another project's", "broken", "misspelt", "bad value", "mysql", "atomic"],
)
def test_a_module_that_cannot_be_obeyed_is_refused_in_one_line(own_site, write, text, cause):
    if text:
        write(text)
    result = own_site.run("migrate")
    [line] = result.stderr.splitlines()
    assert (result.returncode, cause in line) == (1, True), line
