"""The settings of the optional extras, single sign-on and tracing."""

import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from django.core.exceptions import ImproperlyConfigured

from reins import custom_settings, environment

SIGN_ON = {"REINS_OIDC_ISSUER": "https://id.example/", "REINS_OIDC_CLIENT_ID": "a", "REINS_OIDC_CLIENT_SECRET": "b"}
ENDPOINT = {"OTEL_EXPORTER_OTLP_ENDPOINT": "https://collector.example"}


@pytest.fixture
def read(monkeypatch, tmp_path):
    """Reads the settings from these variables. That opens no connection."""

    def read(**variables):
        monkeypatch.setattr(os, "environ", {"HOME": str(tmp_path), "REINS_DATA_DIR": str(tmp_path)} | variables)
        return runpy.run_path(str(Path(environment.__file__).with_name("settings.py")))

    return read


def test_while_they_are_off_a_web_process_imports_none_of_their_libraries(own_site):
    script = """
import sys, django, redis
before = set(sys.modules)  # The Redis client imports OpenTelemetry's metrics wherever they are installed.
django.setup()
import reins.server.web_server, reins.urls
from requests_app.reporting import tracing
tracing.start()
print(*sorted(sys.modules.keys() - before))
"""
    variables = own_site.environment | {"DJANGO_SETTINGS_MODULE": "reins.settings"}
    modules = subprocess.check_output([sys.executable, "-c", script], env=variables, text=True).split()
    assert "requests_app.accounts.pages" in modules
    assert [name for name in modules if name.startswith(("authlib", "joserfc", "opentelemetry", "grpc"))] == []


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ({"REINS_OIDC_ISSUER": "https://id.example"}, "also needs REINS_OIDC_CLIENT_ID and REINS_OIDC_CLIENT_SECRET"),
        (SIGN_ON | {"REINS_OIDC_ISSUER": "http://id.example"}, "REINS_OIDC_ISSUER must be an https:// URL"),
        (SIGN_ON | {"REINS_OIDC_ISSUER": "id.example"}, "REINS_OIDC_ISSUER must be an https:// URL"),
        ({"REINS_OIDC_GROUPS": "admins"}, "REINS_OIDC_GROUPS must list pairs"),
        ({"REINS_OIDC_GROUPS": "cn=admins=Operators"}, "REINS_OIDC_GROUPS must list pairs"),
        ({"REINS_OIDC_GROUPS": '{"admins": 1}'}, "REINS_OIDC_GROUPS must list pairs"),
        ({"OTEL_TRACES_EXPORTER": "zipkin"}, "must be otlp or none"),
        ({"OTEL_TRACES_EXPORTER": "otlp", "OTEL_EXPORTER_OTLP_PROTOCOL": "http/json"}, "must be http/protobuf or grpc"),
    ],
)
def test_a_bad_setting_is_refused(read, variables, cause):
    with pytest.raises(ImproperlyConfigured, match=cause):
        read(**variables)


def test_a_missing_extra_is_named(read, monkeypatch, caplog):
    for name in ("authlib", "opentelemetry.sdk"):
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(ImproperlyConfigured, match=r"REINS_OIDC_ISSUER is set.*\[sign-on\]"):
        read(**SIGN_ON)
    with pytest.raises(ImproperlyConfigured, match=r"OTEL_TRACES_EXPORTER is set.*\[tracing\]"):
        read(OTEL_TRACES_EXPORTER="otlp")
    assert read(**ENDPOINT)["TRACING_PROTOCOL"] == ""
    assert "Tracing is off" in caplog.text


@pytest.mark.parametrize(
    ("variables", "protocol"),
    [
        ({}, ""),
        (ENDPOINT, "http/protobuf"),
        (ENDPOINT | {"OTEL_EXPORTER_OTLP_TRACES_PROTOCOL": "grpc", "OTEL_EXPORTER_OTLP_PROTOCOL": "other"}, "grpc"),
        (ENDPOINT | {"OTEL_SDK_DISABLED": "TRUE"}, ""),
        (ENDPOINT | {"OTEL_TRACES_EXPORTER": "none"}, ""),
    ],
)
def test_the_standard_variables_turn_tracing_on_and_off(read, variables, protocol):
    assert read(**variables)["TRACING_PROTOCOL"] == protocol


def test_groups_may_be_pairs_or_json_or_a_dictionary_in_a_settings_module(read):
    assert read(REINS_OIDC_GROUPS="LLM admins=A, LLM admins=B,c=A")["REINS_OIDC_GROUPS"] == {
        "LLM admins": ["A", "B"],
        "c": ["A"],
    }
    from_module = custom_settings._with_variables({"REINS_OIDC_GROUPS": {"cn=a,dc=b": "A", "c": ("A", "B")}})
    assert from_module["REINS_OIDC_GROUPS"] == {"cn=a,dc=b": ["A"], "c": ["A", "B"]}
