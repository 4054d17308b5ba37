from argparse import ArgumentParser
from typing import Any

from django.contrib.auth.models import User
from django.core.management import CommandError
from django.db import connection, transaction

from requests_app import access, keys
from requests_app.management import base


class Command(base.Command):
    help = "Print a new API key for a user, who is created if new."

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("name", metavar="NAME", help="the user's name")
        parser.add_argument("--operator", action="store_true", help="let the user see and abort everyone's requests")

    def handle(self, *args: Any, **options: Any) -> None:
        if not connection.introspection.table_names():
            base.migrate()
        base.require_migrated()
        with transaction.atomic():
            user = User.objects.filter(username=options["name"]).first() or _create(options["name"])
            if not user.is_active:
                raise CommandError(f"The user {user} is disabled, so a key would not work. Enable them in the admin.")
            if options["operator"]:
                access.make_operator(user)
            _, secret = keys.issue(user, "made in the shell")
        self.stdout.write(secret)


def _create(name: str) -> User:
    user = User(username=name)
    user.set_unusable_password()
    return base.save_user(user, f"{name!r} cannot be a user's name.")
