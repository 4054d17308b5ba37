"""Settings from the environment, and machines that lack something that Reins needs."""

import errno
import fcntl
import os
import resource
import sqlite3
import subprocess
import sys

import pytest
from django.core.exceptions import ImproperlyConfigured

from reins import environment
from reins.backends import config
from reins.management.commands import web

CACHES = ("NUMBA_CACHE_DIR", "TRITON_CACHE_DIR", "XDG_CACHE_HOME")


@pytest.fixture(autouse=True)
def variables(monkeypatch, tmp_path):
    monkeypatch.setattr(os, "environ", {"HOME": str(tmp_path), "REINS_DATA_DIR": str(tmp_path / "data")})
    return os.environ


def failing(number):
    def fail(*arguments):
        raise OSError(number, os.strerror(number))

    return fail


@pytest.mark.parametrize(
    ("read", "text", "value"),
    [
        (environment.flag, " Yes ", True),
        (environment.flag, "off", False),
        (environment.seconds, "1e3", 1000),
        (environment.seconds, "", 7),
        (environment.count, " 12 ", 12),
    ],
)
def test_a_good_value_is_read(variables, read, text, value):
    variables["REINS_X"] = text
    assert read("REINS_X", 7) == value


@pytest.mark.parametrize(
    ("read", "text"),
    [(environment.flag, "ture"), (environment.seconds, "5m"), (environment.seconds, "nan"), (environment.count, "1.5")],
)
def test_a_bad_value_is_refused_and_never_guessed_at(variables, read, text):
    variables["REINS_X"] = text
    with pytest.raises(ImproperlyConfigured, match=f"REINS_X must be .*, not '{text}'"):
        read("REINS_X", 7)


@pytest.mark.parametrize(("text", "cause"), [("X_User", "letters, digits and hyphens"), ("Cookie", "secrets")])
def test_a_header_that_is_never_read_or_has_secrets_cannot_name_a_person(variables, text, cause):
    variables["REINS_X"] = text
    with pytest.raises(ImproperlyConfigured, match=cause):
        environment.header_name("REINS_X")


def test_a_bad_secret_is_not_repeated(variables):
    variables["REINS_X"] = "hunter2é"
    with pytest.raises(ImproperlyConfigured, match=r"^REINS_X must be printable ASCII\.$"):
        environment.token("REINS_X")


@pytest.mark.parametrize(
    ("writable", "has_cache", "moved"), [(True, False, ()), (False, False, CACHES), (False, True, CACHES[:2])]
)
def test_caches_go_to_the_data_folder_only_when_home_is_read_only(
    variables, tmp_path, monkeypatch, writable, has_cache, moved
):
    # Root may write anywhere, so file modes would not do.
    monkeypatch.setattr(os, "access", lambda path, mode: writable if mode == os.W_OK else has_cache)
    environment.data_folder()
    assert tuple(name for name in CACHES if name in variables) == moved
    assert all(variables[name].startswith(str(tmp_path / "data/cache")) for name in moved)


@pytest.mark.parametrize(
    ("module", "call", "number", "action"), [(os, "link", errno.EPERM, "write"), (fcntl, "flock", errno.ENOLCK, "lock")]
)
def test_a_file_system_without_hard_links_or_locks_is_refused(tmp_path, monkeypatch, module, call, number, action):
    monkeypatch.setattr(module, call, failing(number))
    with pytest.raises(ImproperlyConfigured, match=f"Cannot {action} .*: {os.strerror(number)}. Set REINS_DATA_DIR"):
        config.database(tmp_path)


def test_a_lock_that_another_process_has_does_not_stop_a_start(tmp_path):
    with (tmp_path / "reins.sqlite3.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert config.database(tmp_path)["NAME"] == tmp_path / "reins.sqlite3"


def test_an_old_sqlite_is_refused_unless_postgresql_is_used(variables, tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 34, 1))
    with pytest.raises(ImproperlyConfigured, match=r"needs SQLite 3\.35 or later.*DATABASE_URL"):
        config.database(tmp_path)
    variables["DATABASE_URL"] = "postgresql:///reins"
    assert config.database(tmp_path)["NAME"] == "reins"


@pytest.mark.parametrize(("kernel_limit", "reached"), [(2**63, 2**63 - 1), (24_576, 10_240)])
def test_the_limit_on_open_files_is_raised_even_if_the_hard_limit_is_refused(monkeypatch, kernel_limit, reached):
    limits = [(256, 2**63 - 1)]

    def set_limit(kind, pair):
        if pair[0] > kernel_limit:
            raise ValueError("current limit exceeds maximum limit")
        limits.append(pair)

    monkeypatch.setattr(resource, "getrlimit", lambda kind: limits[-1])
    monkeypatch.setattr(resource, "setrlimit", set_limit)
    web._raise_open_file_limit()
    assert limits[-1][0] == reached


def test_on_windows_the_command_names_wsl_before_any_import_fails():
    hide_unix = "import sys; sys.modules.update(fcntl=None, resource=None, termios=None, pwd=None, grp=None)"
    script = f"{hide_unix}; from reins.cli import main; sys.platform = 'win32'; main()"
    result = subprocess.run([sys.executable, "-c", script, "serve"], capture_output=True, text=True)
    assert (result.returncode, "WSL" in result.stderr, "Traceback" in result.stderr) == (1, True, False)
