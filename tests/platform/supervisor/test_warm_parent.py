"""Engines as forks of a warm parent, under a `reins serve` that starts as it does for an operator."""

import os
import subprocess
import sys

import psutil
import pytest

from benchmarks import fake
from reins.supervisor import launching
from tests.harness.site import FAKE_MODEL, Client, Site, is_gone, until

pytestmark = pytest.mark.skipif(not launching.CAN_FORK, reason="engines are forked only on Linux")

WARM_PARENT = "reins.supervisor.warm_parent"
# Its imports take until the file `go` exists, and fail if the file `broken` does.
SLOW_IMPORTS = """
import os, pathlib, runpy, sys, time
runpy.run_path({sabotage!r})
def preload(folder=pathlib.Path({folder!r})):
    while not (folder / "go").exists():
        time.sleep(0.01)
    if (folder / "broken").exists():
        raise ImportError("no module named torch")
    os.environ["IMPORTED_BY"] = str(os.getpid())
if preloading := sys.modules.get("inference.local.preloading"):
    preloading.preload = preload
if loading := sys.modules.get("inference.local.loading"):
    def load(options, original=loading.load_local):
        print("Imported by", os.environ.get("IMPORTED_BY"), flush=True)
        return original(options)
    loading.load_local = load
"""
# It pretends that there is a GPU, since libraries do more as they are imported if there is.
PRELOADING = """
import os, threading, psutil, torch
def refuse(): os._exit(7)
torch.cuda.is_available, torch.cuda.device_count, torch.cuda._lazy_init = lambda: True, lambda: 1, refuse
from django.conf import settings
from reins.supervisor import warm_parent
warm_parent.import_libraries()
warm_parent.preload()
assert not settings.configured and threading.active_count() == 1 and not psutil.Process().children()
if not os.fork():
    os._exit(int(torch.ones(1000, 1000).mm(torch.ones(1000, 1000))[0, 0] != 1000))
assert psutil.Process().num_threads() == 1
assert os.wait()[1] == 0
"""


def slow_imports(folder):
    variables = fake.variables()
    script = SLOW_IMPORTS.format(sabotage=f"{variables['PYTHONPATH']}/sitecustomize.py", folder=str(folder))
    (folder / "sitecustomize.py").write_text(script)
    return variables | {"PYTHONPATH": str(folder)}


def importer_of_the_engine(site):
    return site.log.rpartition("Imported by ")[2].split()[0]


def test_a_killed_engine_is_forked_again_and_no_death_leaves_a_process_behind(tmp_path):
    (tmp_path / "go").touch()
    with Site(tmp_path, **slow_imports(tmp_path)) as site:
        site.run("migrate")
        site.cold = True
        client = site.serve(FAKE_MODEL).operator
        request_id, parent, first = client.start_endless(), site.child(WARM_PARENT), site.child("engine")
        assert site.engine()["pid"] == first.pid == os.getpgid(first.pid)
        assert not [each for each in parent.open_files() if "sqlite" in each.path] + parent.net_connections()

        [standby] = until(lambda: site.children("standby"))
        assert len(site.engines()) == 1
        first.kill()
        client.grows(request_id, attempts=2)
        assert site.child("engine").pid == standby.pid == site.engine()["pid"]
        assert importer_of_the_engine(site) == str(parent.pid)
        assert "The engine process was killed by SIGKILL; starting another now" in site.log

        until(lambda: site.children("standby"))[0].kill()
        parent.kill()
        until(lambda: "The engines' warm parent was killed by SIGKILL; starting another" in site.log)
        client.grows(request_id, by=20)
        assert client.record(request_id)["attempts"] == 2
        site.child("engine").terminate()
        client.grows(request_id, attempts=3)
        assert importer_of_the_engine(site) == str(site.child(WARM_PARENT).pid)
        assert "The engine process exited with status 0" in site.log

        until(lambda: site.children("standby"))
        family = psutil.Process(site.process.pid).children(recursive=True)
        site.child(WARM_PARENT).suspend()
        site.process.kill()
        until(lambda: all(map(is_gone, family)))
        assert "Traceback" not in site.log


@pytest.mark.slow
def test_calls_wait_while_the_libraries_are_imported_and_engines_start_cold_if_that_fails(tmp_path):
    (tmp_path / "go").touch()
    with Site(tmp_path, **slow_imports(tmp_path)) as site:
        key = site.serve(FAKE_MODEL).operator.key
        site.process.terminate()
        assert site.process.wait() == 0
        (tmp_path / "go").rename(tmp_path / "broken")

        site.process = site.spawn("serve", f"--port={site.operator.base_url.port}", f"--model={FAKE_MODEL}")
        client = Client(site, key)
        until(client.is_listening)
        [waiting] = until(lambda: [each for each in site.engines() if each["state"] == "loading"])
        assert waiting["pid"] == site.child(WARM_PARENT).pid
        request_id = client.background(max_tokens=2)

        (tmp_path / "go").touch()
        assert client.ended(request_id)["status"] == "completed"
        assert importer_of_the_engine(site) == "None"
        assert "cannot be kept imported: " in site.log
        assert site.log.count("warm parent exited with status 1; going on without it") == 1


@pytest.mark.slow
def test_a_frozen_warm_parent_only_delays_a_restart(own_site):
    request_id = own_site.serve_fake().operator.start_endless()
    (frozen := own_site.child(WARM_PARENT)).suspend()
    own_site.child("engine").kill()
    own_site.operator.grows(request_id, attempts=2)
    until(lambda: is_gone(frozen))


@pytest.mark.slow
def test_what_is_imported_leaves_cuda_the_settings_and_openmp_alone():
    variables = os.environ | {"OMP_NUM_THREADS": "2", "DJANGO_SETTINGS_MODULE": "reins.settings"}
    done = subprocess.run([sys.executable, "-c", PRELOADING], env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
