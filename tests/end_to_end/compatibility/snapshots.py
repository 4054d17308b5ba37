"""A snapshot is a release's database as SQL, with the credentials that open it and the replies that it gave."""

import csv
import gzip
import io
import json
import sqlite3
import subprocess
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

import psycopg

from benchmarks.services import program
from tests.harness.site import events

RELEASES = Path(__file__).parent / "releases"

# A random Llama with a vocabulary of bytes. It is committed because a stored request resumes only on the same weights.
MODEL = Path(__file__).parent / "model"


def start_local_engine(site):
    """Uses the general path, so that no kernel has to be compiled."""
    return site.start_engine(str(MODEL), "--served-model-name=local", "--dtype=float32", REINS_FUSED="0")


def start_upstream_engine(site, upstream, key):
    flags = ["--served-model-name=remote", f"--upstream={upstream.url}"]
    return site.start_engine(str(MODEL), *flags, REINS_UPSTREAM_KEY=key)


def ask(client, method, path, body=None, headers=None):
    """Makes one call, and returns its reply as JSON data. The method ATTACH follows a request on the websocket."""
    if method == "ATTACH":
        with client.websocket() as socket:
            socket.send("attach", **body)
            socket.expect("done")
        return socket.seen
    reply = client.request(method, path, content=body and json.dumps(body), headers=headers)
    text = reply.text.replace(str(client.base_url), "")  # links to other pages hold the port
    match reply.headers["Content-Type"].partition(";")[0]:
        case "text/event-stream":
            content = list(events(reply))
        case "text/csv":
            content = list(csv.DictReader(io.StringIO(text, newline="")))
        case "application/x-ndjson":
            content = [json.loads(line) for line in text.splitlines()]
        case _:
            content = json.loads(text)
    return {"status": reply.status_code, "content": content}


def save(site, folder, facts):
    """Dumps the database of a site whose processes have all ended."""
    if url := site.environment.get("DATABASE_URL"):
        command = [program("pg_dump"), "--inserts", "--no-owner", "--no-privileges", url]
        lines = subprocess.run(command, check=True, capture_output=True, text=True).stdout.split("\n")
        setup, sql = "postgresql", "\n".join(line for line in lines if not line.startswith("\\"))  # psql's own commands
    else:
        with closing(sqlite3.connect(site.folder / "data/reins.sqlite3")) as database:
            setup, sql = "sqlite", "\n".join(database.iterdump())
        facts = facts | {"secret_file": (site.folder / "data/secret").read_text()}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{setup}.sql.gz").write_bytes(gzip.compress(sql.encode()))
    (folder / f"{setup}.json.gz").write_bytes(gzip.compress(json.dumps(facts, indent=1).encode()))


def restore(site, folder, receiver):
    """Loads a snapshot into a site on which nothing has run, and returns its facts.

    Sessions, browser tokens, idempotency keys and unfinished batches expire, so their times are moved forward, and
    webhooks are pointed at the receiver. Every other value stays as the release wrote it.
    """
    url = site.environment.get("DATABASE_URL")
    setup = "postgresql" if url else "sqlite"
    facts = json.loads(gzip.decompress((folder / f"{setup}.json.gz").read_bytes()))
    sql = gzip.decompress((folder / f"{setup}.sql.gz").read_bytes()).decode()
    renewal = f"""
        UPDATE django_session SET expire_date = '2999-01-01 00:00:00';
        UPDATE requests_app_browsertoken SET expires_at = '2999-01-01 00:00:00';
        UPDATE requests_app_idempotencykey SET used_at = '{datetime.now(UTC):%Y-%m-%d %H:%M:%S}';
    """
    if "teams" in facts:
        renewal += f"""
            UPDATE requests_app_batch SET expires_at = '2999-01-01 00:00:00' WHERE finished_at IS NULL;
            UPDATE requests_app_webhook SET url = '{receiver.url}';
        """
    if url:
        with psycopg.connect(url) as database:
            database.execute(f"{sql}; SET search_path = public; SET timezone = 'UTC'; {renewal}")
    else:
        (site.folder / "data").mkdir()
        (site.folder / "data/secret").write_text(facts["secret_file"])
        with closing(sqlite3.connect(site.folder / "data/reins.sqlite3")) as database:
            database.executescript(sql + renewal)
    return facts
