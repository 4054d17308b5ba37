"""Collects the public names of a running server from the outside, so that it works on any release.

Each name is one line of text that starts with its kind, such as `flag: serve --port`.
"""

import json
import re
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.services import TIMEOUT, until
from tests.harness.schemas import WEATHER
from tests.harness.site import ENDLESS, HELLO, post_events

LIST = Path(__file__).with_suffix(".txt")
HEADING = "# Names that a release made public. record.py adds to this list. Removing a line breaks someone's client.\n"

# The manual names these routes, and the OpenAPI document does not.
UNDESCRIBED_ROUTES = [
    ("POST", "/v1/tokenize"),
    ("POST", "/v1/detokenize"),
    ("GET", "/api/requests/export.jsonl"),
    ("GET", "/api/schema/"),
    ("GET", "/api/docs/"),
    ("GET", "/static/reins/reins.js"),
]

# This runs in `reins shell`. A variable counts as a setting if setting it changes Django's settings, or is refused.
INSPECTION = """
import contextlib, importlib, json, os, sys
from django.contrib.auth.models import Permission
from django.core.exceptions import ImproperlyConfigured
from django.core.management import get_commands, load_command_class

names = [f"permission: {each.codename}" for each in Permission.objects.filter(group__name="Operators")]
for command, app in get_commands().items():
    if app in ("reins", "requests_app") and command != "runserver":
        names.append(f"command: {command}")
        for action in load_command_class(app, command).create_parser("reins", command)._actions:
            if action.help != "==SUPPRESS==" and action.dest not in ("help", "version", "verbosity"):
                names += [f"flag: {command} {flag}" for flag in action.option_strings]
                names += [f"flag: {command} {action.option_strings[0]}={value}" for value in action.choices or ()]

def read_settings():
    for module in [module for module in sys.modules if module.partition(".")[0] == "reins"]:
        del sys.modules[module]
    try:
        found = vars(importlib.import_module("reins.settings"))
    except ImproperlyConfigured as error:
        return str(error)
    return {name: repr(value) for name, value in found.items() if name.isupper() and name != "LOGGING"}

os.chdir(os.environ["REINS_DATA_DIR"])
environment, usual = dict(os.environ), read_settings()
for variable in os.environ["CANDIDATES"].split():
    os.environ[variable] = "7"
    if read_settings() != usual:
        names.append(f"setting: {variable}")
    del os.environ[variable]
    os.environ.update(environment)
print(json.dumps(names))
"""


def read_list():
    return {line for line in LIST.read_text().splitlines() if not line.startswith("#")}


def add_to_list(names):
    names = set(names) | (read_list() if LIST.exists() else set())
    LIST.write_text(HEADING + "".join(f"{name}\n" for name in sorted(names)))


def collect(site, variables):
    """A process cannot list the environment variables that it reads, so `variables` names those to try."""
    client = site.operator
    document = client.get("/api/schema/").json()
    inspection = site.run("shell", "--verbosity=0", "--command", INSPECTION, CANDIDATES=" ".join(variables))
    assert inspection.returncode == 0, inspection.stderr
    return {
        *json.loads(inspection.stdout),
        *routes(site, document),
        *described_names(document),
        *stream_fields(client),
        *frames(client),
        *metrics(client),
        *javascript_names(client.get("/static/reins/reins.js").text),
    }


def operations(document):
    """The names of a path's parameters are not public, so they are left out."""
    for path, methods in document["paths"].items():
        for method, operation in methods.items():
            yield method.upper(), re.sub(r"\{\w+\}", "{}", path.replace("export.{kind}", "export.csv")), operation


def routes(site, document):
    """A route counts only if it answers. Without a key a known path gives 401, and an unknown one 404."""
    with httpx.Client(base_url=site.url, timeout=TIMEOUT, trust_env=False) as anonymous:
        for method, path in [*((method, path) for method, path, _ in operations(document)), *UNDESCRIBED_ROUTES]:
            call = method, path.replace("{}", "none")
            body = None if method == "GET" else "{"  # it is not JSON, so the call changes nothing
            if (
                anonymous.request(*call).status_code != 404
                and site.operator.request(*call, content=body).status_code != 405
            ):
                yield f"route: {method} {path}"


def described_names(document):
    for method, path, operation in operations(document):
        for parameter in operation.get("parameters", ()):
            if parameter["in"] != "path":
                yield f"{parameter['in']} parameter: {method} {path} {parameter['name']}"
        for field in schema_fields(document, json_schema_of(operation.get("requestBody", {}))):
            yield f"body field: {method} {path} {field}"
        for status, reply in operation["responses"].items():
            fields = schema_fields(document, json_schema_of(reply))
            if status.startswith("2"):
                yield from (f"reply field: {method} {path} {field}" for field in fields)
            elif path.startswith("/v1"):
                yield from (f"error field: {field}" for field in fields)
                yield from (f"error code: {status} {code}" for code in re.findall(r"`(\w+)`", reply["description"]))


def json_schema_of(message):
    return message.get("content", {}).get("application/json", {}).get("schema", {})


def schema_fields(document, schema, prefix="", references=()):
    """The dotted path of each property. Lists and alternatives add nothing to a path."""
    if (reference := schema.get("$ref")) and reference not in references:
        target = document["components"]["schemas"][reference.rpartition("/")[2]]
        yield from schema_fields(document, target, prefix, (*references, reference))
    for part in [schema.get("items"), *schema.get("allOf", ()), *schema.get("anyOf", ()), *schema.get("oneOf", ())]:
        if part:
            yield from schema_fields(document, part, prefix, references)
    for name, part in schema.get("properties", {}).items():
        yield prefix + name
        yield from schema_fields(document, part, f"{prefix}{name}.", references)


def value_fields(value, prefix=""):
    """The dotted path of each key in JSON data."""
    if isinstance(value, list):
        for item in value:
            yield from value_fields(item, prefix)
    elif isinstance(value, dict):
        for name, item in value.items():
            yield prefix + name
            yield from value_fields(item, f"{prefix}{name}.")


def example_chats(client):
    """One chat that has text with logprobs, and one that has a tool call. Both fill every optional field they can."""
    [letter] = client.post("/tokenize", json={"prompt": "a"}).json()["tokens"]
    chat = {"messages": HELLO, "seed": 1, "return_token_ids": True}
    return [
        chat | {"logit_bias": {letter: 100}, "max_tokens": 2, "n": 2, "logprobs": True, "top_logprobs": 1},
        chat | {"tools": [WEATHER], "tool_choice": "required", "parallel_tool_calls": False},
    ]


def stream_fields(client):
    """The OpenAPI document does not describe the events of streams, so these come from real ones."""
    chats, usage = example_chats(client), {"stream_options": {"include_usage": True}}
    short = {"logit_bias": chats[0]["logit_bias"], "max_tokens": 2}
    for path, body in [("/v1/completions", short | {"prompt": "Hi"}), *(("/v1/chat/completions", c) for c in chats)]:
        yield from (f"stream field: {path} {field}" for field in value_fields(post_events(client, path, body | usage)))

    call = {"tools": [{"type": "function"} | WEATHER["function"]], "tool_choice": "required"}
    for body in {"logit_bias": short["logit_bias"], "max_output_tokens": 2}, call | {"parallel_tool_calls": False}:
        for event in post_events(client, "/v1/responses", body | {"input": "Hi"}):
            yield from (f"stream field: /v1/responses {event['type']} {field}" for field in event)


def frames(client):
    """A client's frame counts if the server does what it asks. A server's frame gives its fields."""
    with client.websocket() as socket, client.websocket() as second:
        for chat in example_chats(client):
            socket.expect("done", id=socket.generate(**chat))
        yield "client frame: generate ref"

        request_id = socket.generate(prompt="Hi", background=True, **ENDLESS)
        if client.record(request_id)["background"]:
            yield "client frame: generate background"
        offset = socket.expect("delta", id=request_id)["offset"]
        second.send("attach", id=request_id, offsets=[offset + 10**6], ref="too far")
        if second.expect("error")["error"]["param"] == "offsets":
            yield "client frame: attach offsets"
        second.send("attach", id=request_id)
        second.expect("delta", id=request_id)
        yield "client frame: attach id"

        socket.send("abort", id=request_id, note="why")
        if client.ended(request_id)["abort_note"] == "why":
            yield from ("client frame: abort id", "client frame: abort note")
        socket.send("generate", ref="mine", prompt="Hi", **ENDLESS)
        socket.send("abort", ref="mine")
        if socket.expect("done", id=socket.expect("accepted", ref="mine")["id"])["status"] == "aborted":
            yield "client frame: abort ref"
    for frame in socket.seen + second.seen:
        yield from (f"server frame: {frame['type']} {field}" for field in value_fields(frame))


def metrics(client):
    """Some series exist only while a request is live, or once the engine has reported its first tokens."""
    request_id = client.start_endless()
    until(lambda: "reins_time_between_tokens_seconds_count" in client.get("/metrics").text)
    families = list(text_string_to_metric_families(client.get("/metrics").text))
    client.abort(request_id)
    for sample in (sample for family in families for sample in family.samples):
        yield f"metric: {sample.name}"
        yield from (f"metric: {sample.name} {label}" for label in sample.labels)


def javascript_names(source):
    """The exported classes, and every class's methods, the options that they take, and the fields that it sets."""
    source = re.sub(r"(?s)/\*.*?\*/|(?m:^\s*//[^\n]*)", "", source)
    for exported, name, body in re.findall(r"(?ms)^(export )?class (\w+)(.*?)^}", source):
        owner = name if exported else "generation"  # the manual's word for what `generate` and `attach` return
        for method, parameters in re.findall(r"(?m)^  (?:async )?\*?([\w\[\].]+)\((.*)\) \{$", body):
            if exported or method != "constructor":
                yield f"reins.js: {owner} {method}()"
            options = re.search(r"\{(.+?)\}", parameters) if exported else None
            for option in options[1].split(",") if options else ():
                yield f"reins.js: {owner} {method}() {option.split()[0]}"
        if name != "Reins":  # the manual names none of its fields
            yield from (f"reins.js: {owner} {field}" for field in re.findall(r"\bthis\.(\w+) =", body))
