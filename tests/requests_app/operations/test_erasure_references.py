"""An erasure finds a person by references, so it leaves nothing of theirs and changes nothing of anyone else's."""

from datetime import timedelta
from importlib import import_module

import pytest
from django.apps import apps
from django.contrib.auth.models import User
from django.core.management import CommandError, call_command
from django.db import connection, transaction
from django.db.models import F, Q

from benchmarks.services import until
from requests_app.admission import idempotency
from requests_app.auth.callers import Actor, Caller
from requests_app.core import database
from requests_app.lifecycle import batches, files, settling, transitions
from requests_app.lifecycle.changes import AbortCause
from requests_app.models import (
    AuditEntry,
    Batch,
    Body,
    ConversationItem,
    FileLine,
    Mention,
    Pause,
    Reference,
    Request,
    Tally,
)
from requests_app.operations import aborting, conversations, key_changes, pauses, retention, teams
from requests_app.operations.erasure import steps
from requests_app.operations.erasure.run import Erasure, NoSuchEndUserError
from requests_app.operations.erasure.subjects import Subject
from requests_app.operations.selectors import Selector
from requests_app.reporting import usage
from tests.harness import tables
from tests.harness.forms import send

SHELL = Actor("shell", "cli")
migration = import_module("requests_app.migrations.0019_references_of_stored_data")


@pytest.fixture(autouse=True)
def quiet(sent_notices):
    pass


@pytest.fixture
def root(world, client):
    client.force_login(user := User.objects.create(username="root", is_staff=True, is_superuser=True))
    return Caller(user)


def erase(**subject):
    return Erasure(Subject(**subject), SHELL).run()


def settle():
    transitions.abort(Request.objects.all(), AbortCause("timeout"))
    settling.settle(1000)


def totals():
    return {row["end_user"]: row["requests"] for row in usage.report(["end_user"], {}, None)}


def rename(client, user, name):
    form = {"username": name, "initial-username": user.username, "is_active": "on", "initial-is_active": "True"}
    assert client.post(f"/admin/auth/user/{user.pk}/change/", form).status_code == 302
    user.refresh_from_db()


def test_erasing_a_short_name_changes_nothing_of_anyone_elses(world, root):
    key, _ = key_changes.create("ben", {"name": "worker-1"}, root.as_actor("ticket 1"))
    ben, retry = Caller(key.user, key), idempotency.Retry.of("order-1", "completions", {})
    [order] = idempotency.admit_or_join(retry, lambda: [world.prepare(label="1", input={"prompt": "1"})], ben, None)
    conversations.create(ben, {"page": "1"}, {})
    broken = files.create(user=ben.user, filename="1.jsonl", is_whole=True, faults=[])
    files.write(broken.pk, [files.Line(0, None, None, b'{"custom_id": "1", "user": "12"')])
    pauses.pause({"key": key.public_id}, root.as_actor("see 1"))
    aborting.abort(Selector(["1"]), ben.abort_scope(), Actor("olga", "cli", "job 1"))
    theirs = world.admit(end_user="1", label="1")
    settle()
    before = tables.dump()
    listed = Erasure(Subject("1"), SHELL).count()["changes"]
    assert (set(listed), listed["requests"]["ids"]) == ({"requests", "usage_days"}, [theirs.public_id])
    assert tables.changed_since(before) == {}

    erase(end_user="1")
    changed = tables.changed_since(before)
    assert {key for key in changed if key[0] != "Tally"} == {("Request", theirs.pk), ("Body", theirs.pk)}
    assert idempotency.admit_or_join(retry, list, ben, None) == [order]
    before = tables.dump()
    with pytest.raises(CommandError, match="No such end user"):
        call_command("erase", "--end-user=worker")
    assert tables.dump() == before


def test_one_applications_end_user_can_be_erased_without_anothers_of_the_same_name(world):
    theirs = transitions.admit([world.prepare(end_user="7")], Caller(User.objects.create(username="shop")), None)[0]
    world.admit(end_user="7")
    settle()
    assert Erasure(Subject("7"), SHELL).count()["sent_by"] == ["ana", "shop"]
    erase(end_user="7", sent_by="ana")
    assert (list(Request.objects.filter(end_user="7")), totals()) == ([theirs], {None: 1, "7": 1})
    with pytest.raises(CommandError, match="nothing that 'ana' sent is stored"):
        call_command("erase", "--end-user=7", "--sent-by=ana")


def test_a_call_that_is_settled_during_an_erasure_can_be_erased_by_the_next(world, monkeypatch):
    world.admit(end_user="eve")
    settle()
    retention.delete_batch(database.now())
    erase_tallies = steps.erase_tallies
    with monkeypatch.context() as patch:
        patch.setattr(steps, "erase_tallies", lambda pks: (world.admit(end_user="eve"), settle(), erase_tallies(pks)))
        erase(end_user="eve")
    assert totals() == {None: 1, "eve": 1}
    world.claim(), world.admit(end_user="eve"), settle()
    assert (erase(end_user="eve")["requests"], totals()) == (2, {None: 3})


def test_what_a_deleted_record_led_to_is_still_found(world, root):
    conversation = conversations.create(world.caller, {"about": "private"}, {"item": "private"})
    world.admit(end_user="eve", session="private", conversation_id=conversation.public_id)
    aborting.abort(Selector(session="private"), root.abort_scope(), root.as_actor("private"))
    settle()
    assert retention.delete_batch(database.now()) == 1
    assert set(erase(end_user="eve")["changes"]) == {"conversations", "audit_entries", "usage_days"}
    assert tables.holding("private", "'eve'") == set()


@pytest.mark.parametrize("at_once", [1, 100])
@pytest.mark.parametrize("link", ["continues", "turn", "reference", "item"])
def test_copies_are_erased_after_every_record_that_led_to_them_has_been_deleted(world, monkeypatch, link, at_once):
    def respond(text="own", **more):
        messages = [{"role": "user", "content": text}]
        return world.admit(endpoint=Request.Endpoint.RESPONSES, conversation=messages, **more)

    talk = conversations.create(world.caller, {}, {})
    source = respond("private", end_user="eve", conversation_id=talk.public_id if link == "turn" else None)
    if link == "item":
        conversations.add_items(talk, {"copy": "private", "other": "kept"}, {"copy": source.pk})
    links = {"continues": {"continues": source.public_id}, "reference": {"sources": (source.pk,)}}
    middle = respond("private", end_user="mo", **links.get(link, {"conversation_id": talk.public_id}))
    if link == "turn":
        conversations.erase(Q(pk=talk.pk))
    unrelated = respond(end_user="eve")
    settle()
    cutoff = database.now()
    last, other = respond("private", continues=middle.public_id), respond("kept")
    settle()
    monkeypatch.setattr(retention, "BATCH", at_once)
    while retention.delete_batch(cutoff):
        pass
    assert not Request.objects.filter(pk__in=[source.pk, middle.pk, unrelated.pk]).exists()

    User.objects.create(username="shop")
    with pytest.raises(NoSuchEndUserError):
        erase(end_user="eve", sent_by="shop")
    assert erase(end_user="eve")["changes"]["later_responses"]["ids"] == [last.public_id]
    assert tables.holding("private", "'eve'") == set()
    assert Body.objects.get(request=other).conversation
    assert ConversationItem.objects.filter(data="kept").exists() == (link == "item")
    erase(user="ana")
    assert tables.holding("'mo'") == set()


@pytest.mark.parametrize("is_from_a_release", [False, True])
def test_a_renamed_account_loses_every_name_and_whoever_took_one_keeps_it(root, client, is_from_a_release):
    key, _ = key_changes.create("maiden", {"name": "Zelda's laptop"}, root.as_actor("for Zelda"))
    key_changes.change(key, {"name": "Zelda's phone"}, root.as_actor())
    team = teams.create("red", {"members": ["ben", "maiden"]}, root.as_actor())
    teams.change(team, {"members": ["ben", "cai", "maiden"]}, root.as_actor("Cai has joined"))
    pauses.pause({"user": "ben"}, Caller(key.user).as_actor("signed Zelda"))
    rename(client, key.user, "married")
    assert Pause.objects.get().by == "married"
    key_changes.create("maiden", {"name": "the newcomer's"}, root.as_actor("welcome"))
    if is_from_a_release:
        Mention.objects.all().delete()
        Pause.objects.update(author=None, actor="maiden")
        migration.find_mentions(apps, None)
        migration.find_authors(apps, None)
    before, listed = tables.dump(), Erasure(Subject(user="married"), SHELL).count()["changes"]

    erase(user="married")
    entries = {row["public_id"] for (model, _), row in tables.changed_since(before).items() if model == "AuditEntry"}
    assert (tables.holding("married", "Zelda"), sorted(entries)) == (set(), listed["audit_entries"]["ids"])
    [kept] = [each for each in AuditEntry.objects.all() if "maiden" in str(vars(each))]
    assert (kept.note, Pause.objects.get().by) == ("welcome", f"erased#{key.user_id}")
    change = AuditEntry.objects.get(action="team_change")
    assert (change.note, change.result["after"]["members"]) == (
        "Cai has joined",
        ["ben", "cai", Pause.objects.get().by],
    )


def test_an_account_that_was_deleted_can_be_erased_from_the_trail(root, client):
    teams.change(teams.create("red", {"members": ["gone"]}, root.as_actor()), {"members": []}, root.as_actor())
    send(client, client.get(f"/admin/auth/user/{User.objects.get(username='gone').pk}/delete/"))
    assert tables.holding("gone") == {"AuditEntry", "LogEntry"}
    erase(user="gone")
    assert tables.holding("gone") == set()


def test_a_line_that_is_erased_while_its_cancelled_batch_ends_it_gets_no_result_with_its_name(world):
    file = files.create(user=world.caller.user, is_whole=True, lines=1)
    files.write(file.pk, [line := files.Line(0, "for-eve", "eve", b"{}")])
    batch = batches.create(world.caller, file, timedelta(1), endpoint="/v1/completions")
    erase(end_user="eve")
    batches.skip(batch, [line])
    assert tables.holding("for-eve") == set()


@pytest.mark.postgresql
def test_a_batch_that_ends_while_its_lines_are_being_erased_waits_and_does_not_deadlock(world, meanwhile):
    file = files.create(user=world.caller.user, is_whole=True, lines=1)
    files.write(file.pk, [line := files.Line(0, "for-eve", "eve", b"{}")])
    batch = batches.create(world.caller, file, timedelta(1), endpoint="/v1/completions")
    batches.skip(batch, [line])

    def finish():
        try:
            batches.finish(batch)
        finally:
            connection.close()

    with transaction.atomic(), connection.cursor() as cursor:
        steps.erase_lines(FileLine.objects.filter(file=file))
        finishing = meanwhile(finish)
        until(lambda: cursor.execute("SELECT 1 FROM pg_locks WHERE NOT granted").fetchone())
        steps.erase_lines(FileLine.objects.filter(file=batch.error_file))
    finishing.result()
    assert (Batch.objects.get().status, tables.holding("for-eve")) == ("completed", set())


def test_the_migration_mends_what_earlier_erasures_left(world):
    file = files.create(user=world.caller.user, is_whole=True, lines=2)
    files.write(file.pk, [files.Line(n, f"for-{name}", name, b"{}") for n, name in enumerate(["ada", "eve"])])
    batch = batches.create(world.caller, file, timedelta(1), endpoint="/v1/completions")
    batches.stop(Batch.objects.all())
    batches.skip(batch, [files.Line(n, f"for-{name}", None, b"{}") for n, name in enumerate(["ada", "eve"])])
    erase(end_user="ada")
    world.admit(end_user="eve"), world.admit(end_user="eve"), settle()
    Tally.objects.filter(end_user="eve").update(end_user="", requests=F("requests") + 1)
    assert (tables.holding("for-ada"), totals()) == ({"FileLine"}, {None: 3})

    migration.name_lines_that_never_started(apps, None)
    migration.return_shares(apps, None)
    assert (tables.holding("for-ada"), totals()) == (set(), {None: 1, "eve": 2})
    assert (FileLine.objects.filter(end_user="eve").count(), erase(end_user="eve")["requests"]) == (2, 2)


def test_the_migration_finds_the_item_references_of_stored_responses(world):
    source, item = world.admit(public_id=f"resp_{'a' * 24}", endpoint="responses"), {"id": f"msg_{'a' * 24}_0"}
    inputs = [item | {"type": "item_reference"}], [item], [item | {"role": "assistant", "content": "Sent whole"}], "Hi"
    typed, bare, *_ = (world.admit(endpoint="responses", input={"id": 1, "input": each}) for each in inputs)
    import_module("requests_app.migrations.0023_references_in_stored_bodies").find_references(apps, None)
    assert set(Reference.objects.values_list("source", "request")) == {(source.pk, typed.pk), (source.pk, bare.pk)}
