"""The data folder's disk fills up, and the web process dies meanwhile."""

import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from websockets.exceptions import InvalidStatus

from tests.harness import batches
from tests.harness.site import Site, until

pytestmark = [pytest.mark.sqlite, pytest.mark.skipif(sys.platform != "linux", reason="it mounts a tmpfs")]
ONCE = {"prompt": "Once", "max_tokens": 1}


@pytest.fixture
def small_disk(tmp_path):
    """A tmpfs in a private mount namespace, which needs no privileges. The path leads into that namespace."""
    script = f"mount -t tmpfs -o size=32m tmpfs {tmp_path}/data && echo mounted && exec cat"
    (tmp_path / "data").mkdir()
    if not shutil.which("unshare"):
        pytest.skip("unshare is not installed")
    with subprocess.Popen(["unshare", "-rm", "sh", "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as own:
        if not own.stdout.readline():
            pytest.skip("this machine allows no private mount")
        yield own.pid


@pytest.fixture
def small_site(tmp_path, small_disk, monkeypatch):
    enter = ["nsenter", f"--target={small_disk}", "--user", "--mount", "--preserve-credentials", f"--wd={Path.cwd()}"]
    monkeypatch.setattr("benchmarks.deployment._reins", lambda given: [*enter, sys.executable, "-m", "reins", *given])
    with Site(tmp_path, cold=True) as site:
        site.folder = Path(f"/proc/{small_disk}/root{tmp_path}")
        yield site.serve_fake()


@pytest.mark.slow
def test_an_upload_that_does_not_fit_is_refused_and_leaves_the_server_working(small_site):
    client = small_site.operator
    # The second file is small enough to be begun, and its many rows then take far more room than its bytes.
    for data in (
        batches.jsonl([{"prompt": "x" * 10**5}] * 400),
        b"".join(b'{"custom_id":"%d%s"}\n' % (number, b"x" * 250) for number in range(50_000)),
    ):
        refused = client.post("/v1/files", data={"purpose": "batch"}, files={"file": data})
        assert (refused.status_code, "too little room" in refused.text) == (503, True)
        assert client.post("/v1/completions", json=ONCE).status_code == 200
        until(lambda: small_site.run("shell", "-v0", "-c", "print(FileLine.objects.count())").stdout == "0\n")
    batches.upload(client, batches.jsonl([{"prompt": "x" * 10**5}] * 50))


@pytest.mark.slow
def test_a_full_disk_is_named_across_a_restart_and_everything_recovers(small_site):
    site, client, filler = small_site, small_site.operator, small_site.folder / "data/filler"
    background = client.start_endless()

    def assert_refused():
        until(lambda: "disk is full" in client.get("/health").json().get("detail", ""))
        refused = client.post("/v1/completions", json=ONCE)
        assert (refused.status_code, refused.json()["error"]["code"]) == (503, "database_unavailable")
        assert "disk is full" in refused.json()["error"]["message"]
        assert client.get("/health/live").status_code == 200

    with suppress(OSError):
        filler.write_bytes(bytes(2**25))
    assert_refused()
    site.child("web").kill()
    until(lambda: "starting another" in site.log)
    assert_refused()
    with pytest.raises(InvalidStatus, match="503"), client.websocket():
        pass

    filler.unlink()
    until(lambda: client.get("/health").status_code == 200)
    assert client.post("/v1/completions", json=ONCE).status_code == 200
    client.grows(background)
    assert site.log.count("starting another") == 1
