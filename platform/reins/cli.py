"""The `reins` command: Django's management commands, run with Reins' settings."""

import gc
import os
import sys
from importlib.metadata import version

import django
from django.core.exceptions import ImproperlyConfigured
from django.core.management import execute_from_command_line
from django.db import DatabaseError

from requests_app.core.errors import first_line

USAGE = """\
usage: reins COMMAND [options]

  serve      migrate, then run one web process and one engine
  web        run one web process
  engine     run one engine
  createkey  make an API key
  abort      stop requests
  pause      refuse new calls, or keep an engine from claiming
  resume     lift a pause
  prune      blank old texts, or delete old records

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
    os.environ["DJANGO_SETTINGS_MODULE"] = "reins.settings"  # a shell may have it set for another project
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # its thread pool would take cores from the model
    try:
        gc.disable()  # imports leave little garbage, and looking for it would slow every start
        django.setup()
        gc.freeze()
        gc.enable()
        execute_from_command_line(["reins", *arguments])
    except ImproperlyConfigured as error:
        sys.exit(f"reins: {error}")
    except DatabaseError as error:
        from requests_app.core import database  # it reads the settings when it is imported

        sys.exit(f"reins: Cannot use the database {database.describe()}: {first_line(error)}")
    except KeyboardInterrupt:
        sys.exit(130)
