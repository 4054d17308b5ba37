"""`reins copy-database`, on a SQLite file that a real server has filled.

compatibility/test_upgrade.py also serves from a copy, of a release that was killed in the middle of its work.
"""

import json
import shutil
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing
from datetime import UTC, date, datetime
from types import SimpleNamespace
from uuid import UUID

import httpx
import psycopg
import pytest
from django.conf import settings

from benchmarks import fake
from benchmarks.receiver import Receiver
from benchmarks.services import until
from benchmarks.vision import as_file, data_url, picture
from reins.copying.tables import all_tables
from tests.end_to_end.compatibility.team_scenario import SIGN_ON
from tests.harness import batches, databases
from tests.harness.site import PASSWORD, Client, Site

pytestmark = pytest.mark.postgresql
MODEL, ODD, SECRET = "tests/fake-vision", "a\0b\ud83d é\uffff\\\t\n", "hunter2"
SHORT = {"model": MODEL, "prompt": "Hi", "temperature": 0, "max_tokens": 4}
TURN = {"model": MODEL, "temperature": 0, "max_output_tokens": 4}
PNG = as_file(picture(0, 60, 40))
ADDED = {"requests_app_auditentry", "requests_app_secret"}  # the tables to which a copy adds a row
# Rows that last only while something is under way, or that no call makes on demand.
BY_HAND = """
from django.contrib.admin.models import LogEntry
from django.contrib.auth.models import Permission
from django.utils import timezone
request, user = Request.objects.first(), User.objects.get(username="gus")
Vectors.objects.create(request=request, first=0, count=1, data=bytes(range(256)) * 2**13)
Event.objects.create(request=request, at=timezone.now().replace(microsecond=0), kind="requeued")
Reading.objects.update_or_create({"most_kv_share": 0.1 + 0.2}, minute=2**31 - 1, engine=Process.objects.first())
LogEntry.objects.create(user=user, object_repr="x", action_flag=1)
user.user_permissions.add(Permission.objects.get(codename="view_pause"))
Request.objects.filter(pk__lte=request.pk + 1).update(turn=2**63 - 1)
"""


def on_sqlite(folder, **variables):
    site = Site(folder, **variables)
    del site.environment["DATABASE_URL"], site.environment["REDIS_URL"]
    return site


def new_target():
    return settings.POSTGRES.new_database().replace("reins@", f"reins:{SECRET}@")


def migrated_target():
    """As a migration job leaves it."""
    databases.fill_if_empty({"DATABASE_URL": (url := new_target())})
    return url


def on_each_team(url, statement):
    body = f"$$ BEGIN {statement}; RETURN NEW; END $$"
    ask(url, f"CREATE FUNCTION meddle() RETURNS trigger LANGUAGE plpgsql AS {body}")
    ask(url, "CREATE TRIGGER meddle BEFORE INSERT ON requests_app_team FOR EACH ROW EXECUTE FUNCTION meddle()")


def ask(url, statement):
    with psycopg.connect(url) as direct:
        cursor = direct.execute(statement)
        return cursor.fetchall() if cursor.description else None


def is_untouched(url):
    return ask(url, "SELECT tablename FROM pg_tables WHERE schemaname = 'public'") == []


def change(site, script):
    with closing(sqlite3.connect(site.folder / "data/reins.sqlite3")) as direct:
        direct.executescript(script)


def refusal(site, *arguments, **variables):
    result = site.run("copy-database", *arguments, **variables)
    assert result.returncode and "Traceback" not in result.stderr, result.stderr
    assert SECRET not in result.stdout + result.stderr
    return result.stderr.splitlines()[-1]


def post(client, path, **body):
    reply = client.post(path, content=json.dumps(body), headers={"Idempotency-Key": str(hash(str(body)))})
    assert reply.is_success, reply.text
    return reply.json()


def fill(site, receiver):
    admin = site.serve(MODEL).operator
    post(admin, "/api/requests/", **SHORT)
    site.wait_until_idle()
    assert site.run("prune", "--older-than=0", "--delete").returncode == 0
    post(admin, "/api/prices/", model=MODEL, input="0.000001", output="999999.999999")
    post(admin, "/api/teams/", name="red", admins=["fay"], budget_per_month="999999999999.999999")
    gus = admin.new_key("gus", team="red", tokens_per_minute=10**6)
    poor = admin.new_key("poor", budget_per_month="4.5")
    assert site.run("link", "gus", "--subject=gus-at-work", **SIGN_ON).returncode == 0
    site.new_key("olga", "--operator")
    (files := site.folder / "files").mkdir()
    for name in "adapter_config.json", "adapter_model.safetensors":
        (files / name).write_text("{}")
    post(admin, "/v1/load_lora_adapter", lora_name="tuned", lora_path=str(files))
    (files / "adapter_model.safetensors").rename(files / "model.safetensors")
    (files / "adapter_config.json").unlink()
    post(admin, "/update_weights_from_disk", model_path=str(files), weight_version="step-1")
    shutil.rmtree(files)

    post(gus, "/api/webhooks/", url=receiver.url, events=["batch.*"])
    post(gus, "/api/tokens/", end_user="eve")
    post(poor, "/v1/completions", **SHORT)
    odd = post(gus, "/v1/completions", **SHORT, user=ODD, request_id=ODD, logit_bias={"9": 1, "10": -1, "1": -2})
    tuned = post(admin, "/v1/completions", **SHORT | {"model": "tuned"})
    image = [{"role": "user", "content": [{"type": "input_image", "image_url": data_url(PNG)}]}]
    conversation = post(gus, "/v1/conversations", items=[{"role": "user", "content": "Hello"}])["id"]
    turn = post(gus, "/v1/responses", **TURN, conversation=conversation, input=image, user="eve")
    post(gus, "/v1/responses", **TURN, input=[{"type": "item_reference", "id": turn["output"][0]["id"]}])
    _, lines, _ = batches.results(gus, batches.start(gus, [SHORT]))
    with site.admin() as browser:
        session = browser.cookies["reins_session"]
    with httpx.Client(base_url=site.url, trust_env=False) as stranger:
        token = stranger.get("/admin/login/").cookies["reins_csrftoken"]
        stranger.post("/admin/login/", data={"username": "fay", "password": "?", "csrfmiddlewaretoken": token})

    admin.pause(user="olga")
    admin.pause(engine=site.engine()["id"])
    batch = batches.start(gus, [SHORT] * 2)
    until(lambda: len(gus.rows(batch=batch)) == 2)
    queued = gus.post("/api/requests/", json=[SHORT] * 2).json()["results"][0]["id"]
    paths = [f"/api/requests/{odd['id']}/", f"/v1/conversations/{conversation}/items"]
    keys = {"admin": admin.key, "gus": gus.key, "poor": poor.key}
    replies = {path: gus.get(path).text for path in paths}
    made = {"conversation": conversation, "turn": turn, "tuned": tuned, "batch": batch, "queued": queued}
    return SimpleNamespace(**made, keys=keys, replies=replies, session=session, line=lines["line-0"])


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    """A stopped installation on SQLite, with what it said while it ran."""
    variables = fake.variables() | {"REINS_WEBHOOK_NETWORKS": "127.0.0.1/32"}
    with on_sqlite(tmp_path_factory.mktemp("old"), **variables) as site, Receiver() as receiver:
        site.facts, site.receiver = fill(site, receiver), receiver
        site.refusal_while_running = refusal(site, new_target())
        site.process.terminate()
        site.process.wait()
        assert (made := site.run("shell", "-c", BY_HAND)).returncode == 0, made.stderr
        change(site, "INSERT INTO requests_app_pin VALUES (1, 'm', 'main', 'abc'), (70, 'n', 'main', 'abc')")
        change(site, "DELETE FROM requests_app_pin WHERE id = 70")
        yield site


@pytest.fixture(scope="module")
def copied(old):
    result = old.run("copy-database", url := new_target(), "--note=moving")
    assert result.returncode == 0, result.stderr
    return SimpleNamespace(url=url, said=result.stdout, progress=result.stderr)


@pytest.fixture
def twin(old, tmp_path):
    """An installation with the same file, for a test to change."""
    with on_sqlite(tmp_path) as site:
        (tmp_path / "data").mkdir()
        shutil.copy(old.folder / "data/reins.sqlite3", tmp_path / "data")
        yield site


def as_on_postgresql(stored, like):
    """A value from SQLite, in the type that PostgreSQL has given."""
    if isinstance(like, datetime):
        return datetime.fromisoformat(stored).replace(tzinfo=UTC)
    return date.fromisoformat(stored) if isinstance(like, date) else UUID(stored) if isinstance(like, UUID) else stored


def rows_of(table):
    return f'SELECT {table.columns} FROM "{table.name}" ORDER BY "{table.key.column}"'


def test_every_value_of_every_table_arrives_as_it_was(old, copied):
    empty = set()
    for table in all_tables():
        before, after = old.query(rows_of(table)), ask(copied.url, rows_of(table))
        empty |= set() if before else {table.name}
        if table.name in ADDED:
            after.pop()
        for stored, arrived in zip(before, after, strict=True):
            assert tuple(map(as_on_postgresql, stored, arrived)) == arrived, table.name
    assert empty == {"requests_app_secret", "requests_app_erasureunderway"}


def test_the_schema_is_a_migrated_one_with_statistics_and_no_id_is_used_again(copied):
    migrated = migrated_target()
    for catalog in (
        "indexdef FROM pg_indexes WHERE schemaname = 'public'",
        "conname, pg_get_constraintdef(oid), convalidated FROM pg_constraint",
        "pg_get_triggerdef(oid), tgenabled FROM pg_trigger WHERE NOT tgisinternal",
    ):
        assert sorted(ask(copied.url, f"SELECT {catalog}")) == sorted(ask(migrated, f"SELECT {catalog}"))
    assert ask(copied.url, "SELECT 1 FROM pg_stats WHERE tablename = 'requests_app_request' AND attname = 'status'")
    assert ask(copied.url, "SELECT pg_sequence_last_value('requests_app_pin_id_seq')") == [(70,)]


def test_it_shows_progress_and_says_what_is_not_in_the_database(old, copied):
    assert all(f"{step:9} 100%" in copied.progress for step in ("Copying", "Indexing", "Verifying"))
    for named in "tables agree", "secret key", *(f"{old.folder}/data/{name} is " for name in ("adapters", "weights")):
        assert named in copied.said
    assert SECRET not in copied.said + copied.progress


def test_a_copy_of_the_copy_serves_on_another_machine_as_the_first_did(old, copied, tmp_path):
    facts, variables = old.facts, fake.variables() | {"REINS_WEBHOOK_NETWORKS": "127.0.0.1/32"}
    with Site(tmp_path, DATABASE_URL=(url := migrated_target()), **variables) as site:
        with psycopg.connect(copied.url, application_name="reins"):
            assert "Another program has" in refusal(site, url, DATABASE_URL=copied.url)
        sessions = "SELECT 1 FROM pg_stat_activity WHERE application_name = 'reins' AND datname = current_database()"
        until(lambda: not ask(copied.url, sessions))
        again = site.run("copy-database", url, DATABASE_URL=copied.url)
        assert again.returncode == 0, again.stderr
        assert ask(url, "SELECT pg_sequence_last_value('requests_app_pin_id_seq')") == [(70,)]
        for name in "adapters", "weights":
            shutil.copytree(old.folder / "data" / name, tmp_path / "data" / name)
        (tmp_path / "data/credentials.env").write_text(f"REINS_API_KEY={facts.keys['admin']}")
        admin = site.serve(MODEL).operator
        gus, poor = Client(site, facts.keys["gus"]), Client(site, facts.keys["poor"])

        assert [(each["action"], each["note"]) for each in admin.audit()[:2]] == [
            ("database_copy", ""),
            ("database_copy", "moving"),
        ]
        assert httpx.get(f"{site.url}/admin/", cookies={"reins_session": facts.session}, trust_env=False).is_success
        with site.admin("admin", PASSWORD):
            pass
        for path in facts.replies:
            assert gus.get(path).text == facts.replies[path]
        assert site.engine()["state"] == "paused"  # An engine's pause passes to the one that follows it.
        admin.resume(engine=site.engine()["id"])
        assert gus.ended(facts.queued)["status"] == "completed"
        batch, lines, _ = batches.results(gus, facts.batch)
        assert [line["response"]["body"]["choices"] for line in lines.values()] == [
            facts.line["response"]["body"]["choices"]
        ] * 2
        until(lambda: ("batch.completed", batch["id"]) in old.receiver.heard())
        tuned = admin.post("/v1/completions", json=SHORT | {"model": "tuned"}).json()
        assert tuned["choices"] == facts.tuned["choices"]
        assert poor.post("/v1/completions", json=SHORT).json()["error"]["code"] == "insufficient_quota"
        turn = post(gus, "/v1/responses", **TURN, conversation=facts.conversation, input="And then?")
        assert turn["usage"]["input_tokens"] > facts.turn["usage"]["total_tokens"]

        assert site.query("SELECT data FROM requests_app_image") == [(PNG,)]
        post(admin, "/api/erase/", end_user="eve")
        assert site.query("SELECT data FROM requests_app_image") == []
        assert "Traceback" not in site.log


def test_a_source_that_could_still_be_written_to_is_refused(old, twin):
    assert "Reins is running on" in old.refusal_while_running and "engine on " in old.refusal_while_running
    with closing(sqlite3.connect(twin.folder / "data/reins.sqlite3")) as frozen:
        frozen.execute("SELECT 1 FROM auth_user").fetchall()
        assert "Another program has" in refusal(twin, url := new_target())
    assert is_untouched(url)


def test_a_wrong_source_or_target_is_refused_without_the_password(twin, copied):
    url, address = new_target(), f"127.0.0.1:{settings.POSTGRES.port}"
    ask(url, "CREATE TABLE orders AS SELECT 1")
    assert "is not empty: orders has rows" in refusal(twin, url)
    assert "is not empty" in refusal(twin, copied.url)
    assert "names that same database" in refusal(twin, url, DATABASE_URL=url)
    assert '"absent" does not exist' in refusal(twin, f"postgresql://reins:{SECRET}@{address}/absent")
    assert "percent-encoded" in refusal(twin, f"postgresql://reins:a@{SECRET}@{address}/reins")
    assert "Give only one URL" in refusal(twin, url, url)
    change(twin, "DELETE FROM django_migrations WHERE id = (SELECT max(id) FROM django_migrations)")
    assert "needs migrating" in refusal(twin, url)


def test_the_wrong_data_folder_is_called_empty_and_not_in_need_of_migrating(tmp_path):
    with on_sqlite(tmp_path) as site:
        assert "reins.sqlite3 is empty, so there is nothing to copy" in refusal(site, new_target())


@pytest.mark.slow
def test_a_row_that_postgresql_refuses_is_named_and_not_even_the_schema_is_left(twin):
    url = new_target()
    change(twin, f"INSERT INTO requests_app_pin VALUES (80, 'o', 'main', '{SECRET * 10}')")
    assert "`commit` in the row 80 of requests_app_pin: value too long" in refusal(twin, url)
    assert is_untouched(url)


@pytest.mark.slow
def test_after_ctrl_c_the_same_command_works_also_for_text_that_postgresql_refuses(twin):
    raw = "CAST(x'6100eda0bd' AS text)"  # NUL and half a surrogate pair, with no field to escape them
    change(twin, f"INSERT INTO requests_app_pin VALUES (80, {raw}, 'main', {raw})")
    on_each_team(url := migrated_target(), "PERFORM pg_advisory_xact_lock(1)")
    with psycopg.connect(url) as other:
        other.execute("SELECT pg_advisory_xact_lock(1)")
        process = twin.spawn("copy-database", url)
        until(lambda: ask(url, "SELECT 1 FROM pg_stat_activity WHERE query LIKE 'COPY%' AND wait_event = 'advisory'"))
        assert not twin.can_write()
        process.send_signal(signal.SIGINT)
        assert (process.wait(), "Traceback" in twin.log) == (130, False)

    result = twin.run("copy-database", url, REINS_SECRET_KEY="set by hand")
    assert "requests_app_pin.commit had characters" in result.stdout and "pin.model" not in result.stdout
    assert ask(url, 'SELECT model, "commit" FROM requests_app_pin WHERE id = 80') == [
        ("a\uffff0000\uffffd83d", r"a\u0000\ud83d")
    ]
    assert "Keep REINS_SECRET_KEY" in result.stdout and not ask(url, "SELECT 1 FROM requests_app_secret")


def test_a_copy_that_differs_by_a_microsecond_is_not_kept(twin):
    on_each_team(url := migrated_target(), "NEW.created_at = NEW.created_at + interval '1 microsecond'")
    assert "The copy of requests_app_team differs" in refusal(twin, url)
    assert ask(url, "SELECT count(*) FROM auth_user") == [(0,)]


@pytest.mark.slow
def test_memory_does_not_grow_with_the_number_of_large_rows(twin):
    numbers = "WITH RECURSIVE n(i) AS (SELECT 1 UNION SELECT i + 1 FROM n WHERE i < 60) SELECT i FROM n"
    columns = "digest, media_type, width, height, size, data"
    change(twin, f"INSERT INTO requests_app_image ({columns}) SELECT i, '', 1, 1, 1, zeroblob(8e6) FROM ({numbers})")
    # A child's peak starts at its parent's size, so a small parent measures it.
    script = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    first, second = migrated_target(), migrated_target()
    for source, target in ("", first), (first, second):
        command = [sys.executable, "-c", script, sys.executable, "-m", "reins", "copy-database", target]
        peak = subprocess.check_output(command, env=twin.environment | {"DATABASE_URL": source})
        assert int(peak) >> (20 if sys.platform == "darwin" else 10) < 250
    assert ask(second, "SELECT sum(length(data)) FROM requests_app_image") == [(480_000_000 + len(PNG),)]
