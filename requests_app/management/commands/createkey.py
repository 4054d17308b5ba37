from argparse import ArgumentParser
from typing import Any

from django.db import connection

from requests_app.management import base
from requests_app.operations import key_changes


class Command(base.Command):
    help = "Print a new API key for a user, who is created if new."

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("name", metavar="NAME", help="the user's name")
        rights = "let the user see and abort everyone's requests, and let this key jump the queue"
        parser.add_argument("--operator", action="store_true", help=rights)

    def handle(self, *args: Any, **options: Any) -> None:
        if not connection.introspection.table_names():
            base.migrate()
        base.require_migrated()
        values = {"name": "made in the shell"} | ({"min_priority": None} if options["operator"] else {})
        self.stdout.write(key_changes.create(options["name"], values, base.shell_actor(), options["operator"])[1])
