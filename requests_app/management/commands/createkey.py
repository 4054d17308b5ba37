from argparse import ArgumentParser
from typing import Any

from django.core.management import CommandError
from django.db import transaction

from requests_app.core import database
from requests_app.management import base, limit_flags
from requests_app.models import ApiKey
from requests_app.models.fields import printable
from requests_app.operations import key_changes


class Command(limit_flags.Command):
    help = "Print a new API key for a user, who is created if new."

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("name", metavar="NAME", help="the user's name")
        rights = "let the user see and abort everyone's requests, and let this key jump the queue"
        kind = parser.add_mutually_exclusive_group()
        kind.add_argument("--operator", action="store_true", help=rights)
        kind.add_argument("--team", action=base.StoreOnce, help="make it that team's key, and the user a member")
        parser.add_argument("--key-name", action=base.StoreOnce, metavar="TEXT", help="what the key is for")
        parser.add_argument("--expires-at", action=base.StoreOnce, metavar="TIME", help="in UTC, as in 2030-01-31")
        once = "print nothing, and change nothing, if the user has a working key of that name and team"
        parser.add_argument("--if-missing", action="store_true", help=once)
        base.add_note_flag(parser)
        limit_flags.add_limit_flags(parser, can_clear=False)

    def handle(self, *args: Any, **options: Any) -> None:
        if options["if_missing"] and not options["key_name"]:
            raise CommandError("--if-missing needs --key-name, by which it knows the key.", returncode=2)
        rights = {"min_priority": None} if options["operator"] else {}
        values: dict[str, Any] = {"name": "made in the shell", **rights, **_given(options)}
        base.migrate_if_new()
        with transaction.atomic():
            database.advisory_lock("reins createkey")  # A key that does not exist yet cannot be locked.
            if options["team"]:
                values["team"] = limit_flags.find_team(options["team"])
            same = {"user__username": printable(options["name"]), "name": values["name"], "team": values.get("team")}
            if options["if_missing"] and (key := ApiKey.objects.working().filter(**same).first()):
                self.stderr.write(f"{key.user} has the key {key} already.", style_func=str)
                return
            _, secret = key_changes.create(
                options["name"], values, base.shell_actor(options["note"]), options["operator"]
            )
        self.stdout.write(secret)


def _given(options: dict[str, Any]) -> dict[str, Any]:
    named = {"name": options["key_name"], "expires_at": options["expires_at"]}
    if not (body := {field: text for field, text in named.items() if text} | limit_flags.given_limits(options)):
        return {}
    from requests_app.api.control.keys import KeyChangeBody  # slow to import, and a plain key has nothing to check

    return limit_flags.checked(body, KeyChangeBody)
