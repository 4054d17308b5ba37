from argparse import ArgumentParser
from typing import Any

from django.contrib.auth.models import User
from django.core.management import CommandError

from requests_app.core.errors import quoted
from requests_app.management import base
from requests_app.models.fields import printable
from requests_app.operations import identities


class Command(base.Command):
    help = "Forget a user's failed sign-ins, so that their password may be tried again at once."

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("name", metavar="NAME", help="the user's name")
        base.add_note_flag(parser)

    def handle(self, *args: Any, **options: Any) -> None:
        base.require_migrated()
        if (user := User.objects.filter(username=printable(options["name"])).first()) is None:
            raise CommandError(f"There is no user {quoted(options['name'])}.")
        count = identities.unlock(user, base.shell_actor(options["note"]))
        self.stdout.write(f"Forgot {count} failed sign-in{'s' * (count != 1)} of {user}.")
