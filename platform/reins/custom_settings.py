"""Loads the settings module that DJANGO_SETTINGS_MODULE names, so that all that it sets takes effect or is refused."""

import copy
import difflib
import importlib
import json
import os
import runpy
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from django.core.exceptions import ImproperlyConfigured

from reins.backends import config

OWN = "reins.settings"
VARIABLE = "DJANGO_SETTINGS_MODULE"
_ONLY_VARIABLES = {"DATABASE_URL", "REDIS_URL", "REINS_SECRET_KEY"}  # secrets that Reins' own module does not repeat


def load() -> None:
    """Call it before Django reads its settings."""
    os.environ[VARIABLE] = os.environ.get(VARIABLE, "").strip() or OWN
    if os.environ[VARIABLE] == OWN:
        return
    defaults = copy.deepcopy(_settings_in(vars(importlib.import_module(OWN))))  # the module may change them in place
    module = _import(os.environ[VARIABLE])
    given = _settings_in(vars(module))
    if not defaults.keys() <= given.keys():
        raise _refusal(
            "which does not start with `from reins.settings import *`. If it is another project's, unset the variable"
        )
    if missing := [app for app in ("reins", "requests_app") if app not in given["INSTALLED_APPS"]]:
        raise _refusal(f"whose INSTALLED_APPS lacks {' and '.join(missing)}")
    changed = {name: value for name, value in given.items() if name not in defaults or value != defaults[name]}
    ours = [name for name in changed if name.startswith("REINS_") or name in _ONLY_VARIABLES]
    variables = {name: changed.pop(name) for name in ours}
    known = [*defaults, *_ONLY_VARIABLES]
    if unknown := min(variables.keys() - known, default=None):
        nearest = difflib.get_close_matches(unknown, known, 1, cutoff=0)[0]
        raise _refusal(f"which sets {unknown}. Reins has no such setting, and the nearest is {nearest}")
    if variables:
        vars(module).update(_with_variables(variables) | changed)
    config.complete_database(module.DATABASES)


def _import(name: str) -> ModuleType:
    script_folder = sys.path[0]
    sys.path.append(str(Path.cwd()))  # It comes last, so that a file there hides no library.
    try:
        module = importlib.import_module(name)
    except ImproperlyConfigured:
        raise
    except Exception as error:
        is_missing = isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}.")
        if is_missing or name.startswith("."):
            raise _refusal(
                "and neither the current folder nor PYTHONPATH has such a module. Write it with dots and without "
                "`.py`, or unset the variable"
            ) from None
        raise _refusal(f"which cannot be imported: {type(error).__name__}: {error}") from None
    if Path(module.__file__ or "") == Path(script_folder, *name.split(".")).with_suffix(".py"):
        add_to_path(script_folder)  # the children of `reins serve` are not started from manage.py
    return module


def add_to_path(folder: str) -> None:
    """Makes the folder's modules importable in this process, and in those that it starts."""
    folder, inherited = str(Path(folder).absolute()), os.environ.get("PYTHONPATH", "")
    sys.path.append(folder)
    if folder not in inherited.split(os.pathsep):
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [inherited, folder]))


def _with_variables(variables: dict[str, Any]) -> dict[str, Any]:
    """Reins' own settings, had these been in the environment. So they are checked, and others are derived from them."""
    before = {name: os.environ.get(name) for name in variables}
    try:
        for name, value in variables.items():
            items = value if isinstance(value, list | tuple | set) else [] if value is None else [value]
            os.environ[name] = json.dumps(value, default=list) if isinstance(value, dict) else ",".join(map(str, items))
        return _settings_in(runpy.run_path(str(Path(__file__).with_name("settings.py"))))
    except ImproperlyConfigured as error:
        raise ImproperlyConfigured(f"In {os.environ[VARIABLE]}: {error}") from None
    finally:
        for name, value in before.items():
            os.environ.pop(name, None)
            os.environ.update({} if value is None else {name: value})


def _settings_in(names: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in names.items() if name.isupper()}


def _refusal(cause: str) -> ImproperlyConfigured:
    return ImproperlyConfigured(f"{VARIABLE} is {os.environ[VARIABLE]!r}, {cause}.")
