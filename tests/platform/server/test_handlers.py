import asyncio
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
from django.http import HttpResponse

from reins.server import handlers, limiters, paths
from reins.server.owners import Owner
from requests_app.api.urls import ROUTES
from requests_app.core.limiters import Limiter


@pytest.mark.parametrize("has_disk", [True, False])
def test_unread_replies_are_bounded_for_each_user_until_they_are_read(monkeypatch, has_disk):
    monkeypatch.setattr(limiters, "replies_on_disk" if has_disk else "replies_in_memory", Limiter(2000))
    if not has_disk:
        monkeypatch.setattr(handlers, "_spool", lambda content: None)

    async def status(user, cleanup):
        request = SimpleNamespace(
            scope={"cleanup": cleanup, "owner": Owner(user)}, path_info="/tokenize", method="POST"
        )
        sent = await handlers._within_share(request, HttpResponse(b"x" * 1000, headers={"X-Request-Id": "a"}))
        assert sent["X-Request-Id"] == "a"
        return sent.status_code

    async def exchange():
        with ExitStack() as unread:
            assert [await status(user, unread) for user in (1, 1, 1, 2)] == [200, 200, 429, 200]
        with ExitStack() as later:
            assert await status(1, later) == 200

    asyncio.run(exchange())


def test_no_route_of_the_api_is_taken_for_a_page():
    assert [path for views in ROUTES.values() for path in views if not paths.API.match(f"/{path}")] == []
