"""The first admin account and key, and the text that `reins serve` prints when it is ready."""

import itertools
import json
import math
import os
import secrets
import shlex
import sys
import time
from collections.abc import Sequence
from typing import Any

from django.conf import settings
from django.contrib.auth.models import User
from django.db import DatabaseError, connection, transaction

from reins import custom_settings
from reins.environment import private_file
from reins.supervisor.children import Child
from requests_app.auth import keys
from requests_app.management.base import shell_actor
from requests_app.models import ApiKey, Process
from requests_app.operations import key_changes

NEW_CREDENTIALS = "credentials.new"  # new credentials wait in this file until a start succeeds and can show them
LOOK_SECONDS = 0.25
# A route and a body to try, by the model's feature.
EXAMPLES: dict[str, tuple[str, dict[str, Any]]] = {
    "chat": (
        "chat/completions",
        {"messages": [{"role": "user", "content": "What is the capital of France?"}], "max_tokens": 40},
    ),
    "completions": ("completions", {"prompt": "Once upon a time"}),
    "embed": ("embeddings", {"input": "Hello"}),
    "rerank": ("rerank", {"query": "What is a pear?", "documents": ["A fruit.", "A river."]}),
}


@transaction.atomic
def create_first_credentials() -> None:
    values = {}
    admin = User.objects.filter(is_superuser=True).order_by("-is_active", "pk").first()
    if admin is None:
        password = os.environ.get("DJANGO_SUPERUSER_PASSWORD")
        if not password:
            password = values["REINS_ADMIN_PASSWORD"] = secrets.token_urlsafe(12)
        admin = _create_admin(password)
    elif ApiKey.objects.exists():
        return
    key, secret = keys.issue(admin, "first key")
    key_changes.audit_creation(key, {"name": key.name}, shell_actor())
    values |= {"REINS_ADMIN_USER": admin.username, "REINS_API_KEY": secret}
    path = settings.REINS_DATA_DIR / NEW_CREDENTIALS
    path.unlink(missing_ok=True)
    private_file(path, "".join(f"{variable}={value}\n" for variable, value in values.items()))


def _create_admin(password: str) -> User:
    """An existing user is made the admin only when the operator names them."""
    names = itertools.chain(["admin"], (f"admin{number}" for number in itertools.count(2)))
    name = os.environ.get("DJANGO_SUPERUSER_USERNAME") or next(n for n in names if not User.objects.filter(username=n))
    user = User.objects.filter(username=name).first() or User(username=name)
    user.is_staff = user.is_superuser = True
    user.set_password(password)
    return key_changes.save_user(user, "DJANGO_SUPERUSER_USERNAME")


class Welcome:
    def __init__(self, url: str, webs: Sequence[Child]) -> None:
        self._url, self._webs = url, webs
        self._look_at = 0.0

    def show_if_ready(self, engines: Sequence[Child]) -> None:
        """Prints the text once, when no model is loading any more."""
        if time.monotonic() < self._look_at:
            return
        if not all(each.is_ready or each.fails_alone for each in (*self._webs, *engines)):
            return
        self._look_at, ids = time.monotonic() + LOOK_SECONDS, [each.public_id for each in engines]
        try:
            rows = list(Process.objects.filter(public_id__in=ids).exclude(state=Process.State.LOADING))
        except DatabaseError:
            rows = []
        connection.close()
        if len(rows) == len(ids):
            _show(self._url, sorted(rows, key=lambda row: ids.index(row.public_id)))
            self._look_at = math.inf


def _describe(engine: Process) -> str:
    if engine.state == Process.State.FAILED:
        return f"{engine.model} has failed, and will be tried again. {engine.error}"
    where = "when it is first called" if engine.state == Process.State.UNLOADED else f"on {engine.device}"
    aliases = f", also as {', '.join(engine.aliases)}" if engine.aliases else ""
    return f"Reins is serving {engine.model} {where}{aliases}."


def _show(url: str, engines: list[Process]) -> None:
    new, kept = settings.REINS_DATA_DIR / NEW_CREDENTIALS, settings.REINS_DATA_DIR / "credentials.env"
    lines = ["", *map(_describe, engines), "", f"  API    {url}/v1"]
    lines.append(f"  Admin  {url}/admin/")
    key, preamble = "$REINS_API_KEY", ""
    if new.exists() and sys.stdout.isatty():
        values = dict(line.split("=", 1) for line in new.read_text().splitlines())
        key, password = values["REINS_API_KEY"], values.get("REINS_ADMIN_PASSWORD", "(the password that you set)")
        lines += [f"  Login  {values['REINS_ADMIN_USER']}  {password}", f"  Key    {key}", ""]
        lines.append("Save the password and the key: they are shown only this once.")
    elif new.exists() or kept.exists():  # the output may be a log, so the secrets stay in a file
        if new.exists():
            new.replace(kept)
        lines += ["", f"The admin login and the key are in {kept}"]
        preamble = f". {shlex.quote(str(kept))}; "
    else:
        folder = ["env", f"REINS_DATA_DIR={settings.REINS_DATA_DIR}"] if "REINS_DATA_DIR" in os.environ else []
        module = [f"--settings={settings.SETTINGS_MODULE}"] if settings.SETTINGS_MODULE != custom_settings.OWN else []
        command = shlex.join([*folder, sys.executable, "-m", "reins", "createkey", "me", *module])
        lines += ["", "Keys are shown only when they are made. This line makes one, and tries it:"]
        preamble = f"REINS_API_KEY=$({command}); "
    print("\n".join([*lines, "", f"  {preamble}{_curl(url, engines, key)}", ""]), flush=True)
    new.unlink(missing_ok=True)


def _curl(url: str, engines: list[Process], key: str) -> str:
    route, data = "models", ""
    if engine := next((each for each in engines if each.state != Process.State.FAILED), None):
        features = json.loads(engine.card)["features"] if engine.card else []
        route, body = next((EXAMPLES[name] for name in EXAMPLES if name in features), EXAMPLES["completions"])
        data = f" -d {shlex.quote(json.dumps(({'model': engine.model} if len(engines) > 1 else {}) | body))}"
    return f'curl {shlex.quote(f"{url}/v1/{route}")} -H "Authorization: Bearer {key}"{data}'
