import subprocess
import sys

import pytest
from drf_spectacular.validation import validate_schema

from benchmarks.services import TIMEOUT
from requests_app.api.aborts import NoteBody
from requests_app.api.openapi.document import document
from requests_app.api.urls import ROUTES

CONFIGURATION = """
[checks.not_a_server_error]
expected-statuses = ["2xx", "4xx", "503"]  # a paused server answers 503, and that is in the document

[[operations]]  # Without this, schemathesis changes and revokes the key that it calls with.
include-path-regex = "^/api/keys/.id."
parameters = {{ "path.id" = "{other_key}" }}
"""
CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"


def test_the_document_is_valid_and_has_every_route(capsys):
    validate_schema(schema := document(ROUTES))
    views = {f"/{path}": view for tagged in ROUTES.values() for path, view in tagged.items()}
    served = {(path, m) for path, view in views.items() for m in view.http_method_names if hasattr(view, m)}
    served = {(path, method) for path, method in served if method != "options"}
    described = {(path, method) for path, methods in schema["paths"].items() for method in methods}
    assert described - served == {("/health", "get"), ("/health/live", "get")}
    assert (served - described, capsys.readouterr().err) == (set(), "")


@pytest.mark.slow
@pytest.mark.postgresql  # PostgreSQL refuses more kinds of text than SQLite does.
def test_schemathesis_finds_no_500_and_no_reply_outside_the_schema(own_site, tiny_model, tmp_path):
    site = own_site.serve(tiny_model, "--max-model-len", "256")
    (tmp_path / "schemathesis.toml").write_text(CONFIGURATION.format(other_key=site.operator.new_key("ana").id))
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{site.url}/api/schema/", "--checks", CHECKS]
    command += ["--header", f"Authorization: Bearer {site.operator.key}", "--seed", "1", "--max-examples", "8"]
    command += ["--phases", "examples,fuzzing", "--suppress-health-check", "all", "--generation-database", "none"]
    command += ["--request-timeout", str(TIMEOUT)]
    for part in "--exclude-path", "--include-path":  # Pausing is fuzzed last, since it blocks the other routes.
        done = subprocess.run([*command, part, "/api/pause/"], cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0 and " generated, " in done.stdout, done.stdout + done.stderr
    assert site.operator.rows(), "it made requests, and its key has lasted"
    assert "Traceback" not in site.log


def test_every_json_body_has_an_example_that_its_route_can_read():
    operations = [
        getattr(getattr(view, method), "operation", None) or view.operation
        for views in ROUTES.values()
        for view in views.values()
        for method in ("post", "patch")
        if hasattr(view, method)
    ]
    with_models = [each for each in operations if isinstance(each.body, type) and each.body is not NoteBody]
    assert len(with_models) > 20 and [each.name for each in with_models if not each.example] == []
    for each in with_models:
        each.body.read(each.example)
