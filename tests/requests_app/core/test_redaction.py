import importlib

import pytest
from django.apps import apps
from django.utils import timezone

from requests_app.core.errors import ApiError
from requests_app.core.redaction import without_quotes
from requests_app.lifecycle import transitions
from requests_app.models import Event, Request
from requests_app.operations import retention


@pytest.mark.parametrize(
    ("message", "kept"),
    [
        ("The upstream answered 400: secret: secret", "The upstream answered 400: "),
        ("The engine's parser refused 'secret'.", "The engine's parser refused: "),
        ('It has no "secret".', "It has no: "),
        ("The engine was killed by SIGKILL.", "The engine was killed by SIGKILL."),
    ],
)
def test_only_our_own_words_are_kept(message, kept):
    redacted = without_quotes(message)
    assert redacted.startswith(kept) and "secret" not in redacted and without_quotes(redacted) == redacted


@pytest.mark.parametrize("by", ["prune", "migration"])
def test_a_blanked_request_keeps_no_quote_in_the_database(world, by):
    ids = [world.admit().pk for _ in range(2)]
    world.claim()
    transitions.requeue(Request.objects.live(), "The engine lost its upstream, which answered 500: secret.")
    transitions.fail(Request.objects.live(), ApiError("upstream_error", "The upstream answered 400: secret"))
    Request.objects.filter(pk=ids[0]).update(settled=True)
    if by == "prune":
        retention.blank_batch(timezone.now())
    else:
        Request.objects.filter(pk=ids[0]).update(blanked_at=timezone.now())
        importlib.import_module("requests_app.migrations.0005_blank_quotes").blank_quotes(apps, None)

    for pk, is_kept in zip(ids, (False, True), strict=True):
        error, cause = Request.objects.get(pk=pk).error, Event.objects.get(request=pk, cause__isnull=False).cause
        assert ("secret" in error["message"], "secret" in cause) == (is_kept, is_kept)
        assert error["code"] == "upstream_error" and "answered 400" in error["message"] and "answered 500" in cause
