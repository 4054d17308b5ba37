import logging

import pytest
from django.db import IntegrityError, connection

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
