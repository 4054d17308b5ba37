import contextvars
import threading

import pytest
from django.contrib.auth.models import Group
from django.db import connection

from requests_app.core import database
from requests_app.core.sharing import owner
from requests_app.core.writer import Writer


def block(writer):
    """Keeps the writer busy until the returned event is set."""
    busy, go_on = threading.Event(), threading.Event()
    writer.submit(lambda: (busy.set(), go_on.wait()))
    busy.wait()
    return go_on


@pytest.mark.skipif(database.is_postgresql(), reason="there, urgent writes have a thread of their own")
def test_an_urgent_write_goes_ahead_of_those_waiting(transactional_db):
    writer, order = Writer(), []
    go_on = block(writer)
    futures = [writer.submit(order.append, name, urgent=name == "abort") for name in ("first", "second", "abort")]
    go_on.set()
    for future in futures:
        future.result()
    assert order == ["abort", "first", "second"]


@pytest.mark.postgresql
def test_an_urgent_write_does_not_wait_for_one_that_is_blocked(transactional_db):
    writer = Writer()
    go_on = block(writer)
    assert writer.submit(Group.objects.create, urgent=True).result().pk
    go_on.set()


def test_writes_that_share_a_commit_fail_separately(transactional_db):
    def create(name):
        Group.objects.create(name=name)
        return 1 / (name != "x-bad")

    writer = Writer()
    go_on = block(writer)
    first, bad, last = (writer.submit(create, name) for name in ("x-first", "x-bad", "x-last"))
    go_on.set()
    with pytest.raises(ZeroDivisionError):
        bad.result()
    assert first.result() == last.result() == 1
    assert {group.name for group in Group.objects.filter(name__startswith="x-")} == {"x-first", "x-last"}


def test_a_users_write_goes_ahead_of_another_users_flood(transactional_db):
    def submit(user):
        owner.set(user)
        return writer.submit(order.append, user)

    writer, order = Writer(), []
    go_on = block(writer)
    futures = [contextvars.copy_context().run(submit, user) for user in [1] * 20 + [2]]
    go_on.set()
    for future in futures:
        future.result()
    assert order.index(2) == 1


def test_a_connection_that_is_left_outside_autocommit_is_replaced(world):
    connection.set_autocommit(False)
    database.refresh()
    assert connection.get_autocommit()
