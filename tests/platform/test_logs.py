import base64
import itertools
import logging
from urllib.parse import unquote

import pytest
from django.db import IntegrityError, connection
from hypothesis import given
from hypothesis import strategies as st

from reins.logs import RedactingFormatter


@pytest.mark.postgresql
def test_a_row_that_postgresql_quotes_in_an_error_is_not_logged(db):
    prompt = "a private\nprompt"
    with connection.cursor() as cursor, pytest.raises(IntegrityError, match=prompt) as caught:
        cursor.execute("INSERT INTO requests_app_body (input) VALUES (%s)", [prompt])
    line = RedactingFormatter().format(logging.makeLogRecord({"exc_info": (caught.type, caught.value, caught.tb)}))
    assert "violates not-null" in line
    assert "private" not in line
    assert "prompt," not in line


def logged(message, error=None):
    fields = {"msg": "%s", "args": (message,), "exc_info": error and (type(error), error, None)}
    return RedactingFormatter().format(logging.makeLogRecord(fields))


@given(
    prefix=st.sampled_from(["reins_", "reinstoken_"]),
    secret=st.binary(min_size=32, max_size=32).map(lambda data: base64.urlsafe_b64encode(data).decode().rstrip("=")),
    spellings=st.lists(st.sampled_from(["{0}", "%{1:02x}", "%{1:02X}", "%25{1:02X}"]), min_size=1),
    around=st.sampled_from(["GET /v1/{}/x", "/?key={}&a", "reins.v1, bearer.{}", "x{}x", "Bearer%20{}"]),
)
def test_a_key_or_token_is_never_logged_however_it_is_encoded(prefix, secret, spellings, around):
    written = "".join(form.format(each, ord(each)) for each, form in zip(prefix + secret, itertools.cycle(spellings)))
    line = logged(around.format(written), ValueError(around.format(written)))
    assert line.count(f"{prefix}…") == 2
    assert secret[-20:] not in unquote(unquote(line))


def test_the_upstreams_key_is_not_logged(settings):
    settings.REINS_UPSTREAM_KEY = "sk-upstream-key"
    assert logged("Incorrect key sk-upstream-key") == "Incorrect key …"


@given(st.text(st.characters()) | st.just("a\n2030-01-01 00:00:00 ERROR forged\x1b[2J\r\u202e"))
def test_a_users_text_starts_no_line_and_holds_no_control_character(text):
    assert logged(text).isprintable()
    _, *traceback = logged(text, ValueError(text)).split("\n")
    assert traceback and all(line.startswith("  ") and line.isprintable() for line in traceback)
