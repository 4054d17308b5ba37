"""Any text in a variable or a flag gives a value, or a clear error."""

import os
import re
from argparse import ArgumentTypeError
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from unittest.mock import patch
from urllib.parse import quote

import pytest
from django.core.exceptions import ImproperlyConfigured
from hypothesis import example, given
from hypothesis import strategies as st

from reins import environment
from reins.backends import config
from requests_app.management.base import duration

# A variable can hold no NUL, and bytes that are not UTF-8 arrive as lone surrogates.
CHARACTERS = st.characters(exclude_characters="\0", exclude_categories=["Cs"]) | st.just("\udcff")
TEXTS = st.text(CHARACTERS) | st.text("0123456789.e-+_ ٣²smhd/,:*") | st.floats().map(str)
URL_PARTS = [*"/:@?&=%[],#", "%00", "%ff", "\udcff", "host", "0", "99999", "db", "port", "sslmode", "max_connections"]
URL_ENDS = st.lists(st.sampled_from(URL_PARTS)).map("".join)


def variable(name, text):
    return patch.object(os, "environ", {name: text})


@pytest.mark.parametrize(
    ("read", "is_valid"),
    [
        (lambda name: environment.flag(name, True), lambda value: isinstance(value, bool)),
        (lambda name: environment.seconds(name, 5), lambda value: 0.1 <= value <= 86_400),
        (lambda name: environment.optional_seconds(name, 1), lambda value: value is None or 1 <= value < 10**9),
        (lambda name: environment.count(name, 5), lambda value: 1 <= value < 2**31),
        (environment.token, str.isascii),
        (environment.origins, lambda value: all(each == "*" or "://" in each for each in value)),
        (environment.path_prefix, lambda value: re.fullmatch(r"(/(?!\.+(/|$))[\w.~-]+)*", value, re.ASCII)),
    ],
    ids=["flag", "seconds", "optional seconds", "count", "token", "origins", "prefix"],
)
@given(text=TEXTS)
def test_a_variable_gives_a_valid_value_or_an_error_that_names_it(read, is_valid, text):
    with variable("REINS_X", text):
        try:
            assert is_valid(read("REINS_X"))
        except ImproperlyConfigured as error:
            assert str(error).startswith("REINS_X must ")


@pytest.mark.parametrize(("text", "prefix"), [("llm", "/llm"), ("/llm/", "/llm"), (" /a/b ", "/a/b"), ("/", "")])
def test_a_prefix_may_be_written_with_or_without_its_slashes(text, prefix):
    with variable("REINS_X", text):
        assert environment.path_prefix("REINS_X") == prefix


@pytest.mark.parametrize(
    ("name", "start", "read"),
    [
        ("DATABASE_URL", "postgresql://reins:hunter2@", config.database),
        ("REDIS_URL", "redis://:hunter2@", config.channel_layer),
        ("REDIS_URL", "unix://:hunter2@", config.channel_layer),
    ],
)
@given(end=URL_ENDS | TEXTS)
@example(end="host/%ff")
def test_a_url_gives_settings_or_an_error_without_its_password(name, start, read, end):
    with variable(name, start + end):
        try:
            assert read(Path()).keys() & {"ENGINE", "BACKEND"}
        except ImproperlyConfigured as error:
            assert str(error).startswith(f"{name} must ") and "hunter2" not in str(error)


@given(st.text(st.characters(codec="utf-8", exclude_characters="\0"), min_size=1))
def test_any_password_survives_percent_encoding(password):
    with variable("DATABASE_URL", f"postgresql://reins:{quote(password, safe='')}@host/reins"):
        assert config.database(Path())["PASSWORD"] == password


@given(TEXTS, st.booleans())
def test_a_duration_is_in_range_or_refused(text, needs_unit):
    with suppress(ArgumentTypeError):
        assert timedelta(0) <= duration(text, needs_unit) <= timedelta(days=36_500)


@given(st.integers(0, 36_500), st.sampled_from(["seconds", "minutes", "hours", "days"]))
def test_a_duration_means_what_it_says(number, unit):
    assert duration(f"{number}{unit[0]}") == timedelta(**{unit: number})
