from argparse import ArgumentParser
from typing import Any

from django.core.management import CommandError
from django.db import transaction

from requests_app.api.control.keys import KeyChangeBody
from requests_app.api.control.serializers import KeySerializer
from requests_app.core.errors import quoted
from requests_app.management import base, limit_flags
from requests_app.models import ApiKey
from requests_app.models.fields import printable
from requests_app.models.teams import LIMITS
from requests_app.operations import key_changes


class Command(limit_flags.Command):
    help = "Show or change the quotas of keys. With no arguments, it lists every working key."

    def add_arguments(self, parser: ArgumentParser) -> None:
        chosen = parser.add_mutually_exclusive_group()
        chosen.add_argument("key", nargs="?", metavar="KEY_ID")
        chosen.add_argument("--user", action=base.StoreOnce, metavar="NAME", help="each working key of this user")
        base.add_note_flag(parser)
        limit_flags.add_limit_flags(parser)

    def handle(self, *args: Any, **options: Any) -> None:
        values = limit_flags.checked(limit_flags.given_limits(options), KeyChangeBody)
        if values and options["key"] is None and options["user"] is None:
            raise CommandError("Give a key's id, or --user.", returncode=2)
        base.require_migrated()
        keys = _find(options["key"], options["user"])
        if values:
            with transaction.atomic():
                for key in keys:
                    key_changes.change(key, values, base.shell_actor(options["note"]))
                    key.refresh_from_db()
        for key in keys:
            fields = ["user", "name", "team", "expires_at", "revoked_at", *LIMITS]
            self.show(key.public_id, KeySerializer(key).data, fields)


def _find(public_id: str | None, user: str | None) -> list[ApiKey]:
    keys = ApiKey.objects.select_related("user", "team").order_by("pk")
    if public_id is not None:
        found = list(keys.filter(public_id=printable(public_id)))
        if not found:
            raise CommandError(f"There is no key with the id {quoted(public_id)}. `reins quota` lists the ids.")
    elif user is not None:
        found = list(keys.working().filter(user__username=printable(user)))
        if not found:
            raise CommandError(f"No user called {quoted(user)} has a working key.")
    else:
        found = list(keys.working())
    return found
