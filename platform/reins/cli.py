"""The `reins` command: Django's management commands, run with Reins' settings."""

import gc
import os
import sys
from argparse import ArgumentParser
from importlib.metadata import version

import django
from django.core.exceptions import ImproperlyConfigured
from django.core.management import execute_from_command_line
from django.db import DatabaseError

from requests_app.core.errors import first_line

USAGE = """\
usage: reins COMMAND [options]

  serve      migrate, then run web processes, and an engine for each model
  reload     apply a changed config file to a running `reins serve`
  web        run one web process
  engine     run one engine
  upgrade    migrate, but never under a running process
  pull       download a model's newest commit, for engines to use from their next start
  createkey  make an API key
  quota      show or change the quotas of keys
  team       show, make or change a team
  price      show or set a model's price
  batch      run a file of requests, and write the results
  link       let a single sign-on identity use an existing account
  unlock     forget a user's failed sign-ins
  abort      stop requests
  pause      refuse new calls, or keep an engine from claiming
  resume     lift a pause
  prune      blank old texts, or delete old records
  erase      remove a person's texts and name
  copy-database
             copy everything into an empty PostgreSQL database

`reins COMMAND --help` gives the options. `reins help` also lists Django's commands, such as migrate."""


def main() -> None:
    arguments = sys.argv[1:]
    if sys.platform == "win32":  # this check comes before django.setup(), which imports fcntl
        sys.exit("Reins does not run on Windows itself. Install WSL with `wsl --install`, and run Reins inside it.")
    if arguments in ([], ["-h"], ["--help"]):
        print(USAGE)
        return
    if arguments in (["--version"], ["version"]):
        print(version("django-reins"))
        return
    if arguments[0] == "runserver":
        sys.exit("Django's development server would run no engine, and notice no disconnect. Run `reins serve`.")
    try:
        set_up(arguments)
        execute_from_command_line(["reins", *arguments])
    except ImproperlyConfigured as error:
        sys.exit(f"reins: {error}")
    except DatabaseError as error:
        sys.exit(f"reins: {database_failure(error)}")
    except KeyboardInterrupt:
        sys.exit(130)


def set_up(arguments: list[str]) -> None:
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # its thread pool would take cores from the model
    gc.disable()  # imports leave little garbage, and looking for it would slow every start
    _load_settings(arguments)
    django.setup()
    gc.freeze()
    gc.enable()


def database_failure(error: DatabaseError) -> str:
    from requests_app.core import database  # it reads the settings when it is imported

    return f"Cannot use the database {database.describe()}: {first_line(error)}"


def _load_settings(arguments: list[str]) -> None:
    """Django would read its flags `--settings` and `--pythonpath` only after it has been set up."""
    from reins import custom_settings  # it imports fcntl

    parser = ArgumentParser("reins", add_help=False, allow_abbrev=False)
    parser.add_argument("--settings")
    parser.add_argument("--pythonpath")
    flags, _ = parser.parse_known_args(arguments)
    if flags.settings:
        os.environ[custom_settings.VARIABLE] = flags.settings
    if flags.pythonpath:
        custom_settings.add_to_path(flags.pythonpath)
    custom_settings.load()
