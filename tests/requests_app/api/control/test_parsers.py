"""Whatever a caller sends as a query, a cursor, a time or a selector gives a result or a clear error."""

from contextlib import suppress
from datetime import UTC, datetime
from urllib.parse import urlencode

import pytest
from django.contrib.auth.models import User
from django.http import QueryDict
from hypothesis import given, settings
from hypothesis import strategies as st

from requests_app.api.aborts import AbortBody
from requests_app.api.control import filters, pages
from requests_app.api.control.keys import NewKeyBody
from requests_app.auth.callers import Caller
from requests_app.core.errors import ApiError
from requests_app.models import Request
from requests_app.models.fields import AnyTextField, JsonTextField, compact_json, printable
from requests_app.operations import aborting
from requests_app.operations.selectors import CONDITIONS, Selector
from requests_app.reporting import usage

texts = st.lists(st.sampled_from([*"a0 ,_\0\uffffé²", "\ud800", "\udc00", "00", "ffff"]), max_size=6).map("".join)
offsets = st.sampled_from(["", "Z", "+23:59", "-23:59", "+99:00"])
times = st.builds("{}{}".format, st.datetimes().map(datetime.isoformat), offsets)
times |= st.sampled_from(["0001-01-01", "9999-12-31T23:59:59-23:59", "9998-12", "9998-12-31", "2030-02-30", "2030-W01"])
words = texts | times | st.sampled_from(["true", "queued", "day,user", "end_user,month", "day,day"])


@settings(settings.get_profile("seeded"), max_examples=60)
@given(st.from_regex(r"[npx]?\d{0,19}-?\d{0,20}", fullmatch=True) | texts)
def test_a_cursor_or_a_page_size(text):
    with suppress(ApiError):
        _, (at, pk) = pages._cursor({"cursor": text})
        assert at.tzinfo == UTC and 0 <= pk < 2**63
    with suppress(ApiError):
        assert 1 <= pages._size({"page_size": text}) <= 1000


@pytest.mark.parametrize("kind", [filters.ExportFilters, filters.UsageFilters])
@pytest.mark.django_db
@settings(settings.get_profile("seeded"), max_examples=60)
@given(data=st.data())
def test_a_query(kind, data):
    pairs = data.draw(st.lists(st.tuples(st.sampled_from([*kind.base_filters, "other"]), words), max_size=2))
    query = QueryDict(urlencode(pairs, errors="surrogatepass"))
    try:
        chosen = kind.read(query, Request.objects.all())
        rows = usage.report(chosen.groups, chosen.given, None) if kind is filters.UsageFilters else chosen.qs
    except ApiError as error:
        assert error.status == 400 and error.param in query
    else:
        assert not any(row["requests"] for row in rows)


@settings(settings.get_profile("seeded"), max_examples=60)
@given(words | st.integers() | st.lists(st.none()))
def test_a_keys_expiry(sent):
    try:
        assert NewKeyBody.read({"user": "ana", "expires_at": sent}).expires_at > datetime.now(UTC)
    except ApiError as error:
        assert error.param == "expires_at"


@pytest.mark.django_db
@settings(settings.get_profile("seeded"), max_examples=60)
@given(
    st.dictionaries(
        st.sampled_from([*CONDITIONS, "req_ids"]),
        st.none() | texts | st.floats(allow_nan=False) | st.lists(texts, max_size=2),
        max_size=2,
    )
)
def test_a_selector_never_selects_everything_by_mistake(body):
    caller = Caller(User.objects.get_or_create(username="ana")[0])
    with suppress(ApiError):
        selector = Selector(**AbortBody.read(body).given())
        assert any(selector.to_json().values())
        assert selector.unknown_names().items() <= body.items()
        assert aborting.dry_run(selector, caller.abort_scope()).not_found == [*dict.fromkeys(body.get("req_ids", []))]


@settings(settings.get_profile("seeded"), max_examples=60)
@given(texts)
def test_any_text_is_stored_in_a_form_that_a_database_takes_and_read_back_exactly(text):
    stored = AnyTextField().get_prep_value(text)
    assert b"\0" not in stored.encode() + printable(text).encode()
    assert AnyTextField().from_db_value(stored) == text
    as_json = JsonTextField().get_prep_value([text])
    assert as_json.isascii() and compact_json(JsonTextField().from_db_value(as_json)) == as_json
