from argparse import ArgumentParser
from typing import Any

from django.contrib.auth.models import User
from django.core.management import CommandError

from requests_app.core.errors import quoted
from requests_app.management import base
from requests_app.models.fields import printable
from requests_app.operations import identities


class Command(base.Command):
    help = "Let a person at the identity provider sign in as an existing user, or remove that link."

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("name", metavar="NAME", help="the user's name")
        change = parser.add_mutually_exclusive_group(required=True)
        change.add_argument("--subject", action=base.StoreOnce, help="the provider's id for the person, its `sub`")
        change.add_argument("--remove", action="store_true", help="remove the user's link")
        base.add_note_flag(parser)

    def handle(self, *args: Any, **options: Any) -> None:
        base.require_migrated()
        actor = base.shell_actor(options["note"])
        if (user := User.objects.filter(username=printable(options["name"])).first()) is None:
            raise CommandError(f"There is no user {quoted(options['name'])}.")
        if not options["remove"]:
            identity = identities.link(user, options["subject"], actor)
            self.stdout.write(f"{identity.subject} at {identity.issuer} now signs in as {user}.")
            return
        if not (linked := list(user.identities.all())):
            raise CommandError(f"{user} has no link.")
        for identity in linked:
            identities.unlink(identity, actor)
            self.stdout.write(f"{identity.subject} at {identity.issuer} no longer signs in as {user}.")
