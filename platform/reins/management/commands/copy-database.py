from argparse import ArgumentParser
from typing import Any

from reins.backends import config
from reins.copying.run import copy_database
from requests_app.management import base


class Command(base.Command):
    help = (
        "Copy everything into an empty PostgreSQL database, and verify it. Stop Reins first. If the copy fails or is "
        "interrupted, both databases are left as they were."
    )

    def add_arguments(self, parser: ArgumentParser) -> None:
        address = "postgresql://USER:PASSWORD@HOST:5432/NAME. The password may be in PGPASSWORD instead"
        parser.add_argument("url", metavar="URL", help=address)
        base.add_note_flag(parser)

    def create_parser(self, prog_name: str, subcommand: str, **options: Any) -> Any:
        """argparse repeats an argument that it does not expect, and that may be a URL with a password."""
        parser = super().create_parser(prog_name, subcommand, **options)
        refuse, extra = parser.error, "unrecognized arguments"
        parser.error = lambda message: refuse(f"{extra}. Give only one URL" if message.startswith(extra) else message)
        return parser

    def handle(self, *args: Any, **options: Any) -> None:
        report = copy_database(config.postgresql(options["url"], "The URL"), base.shell_actor(options["note"]))
        self.stdout.write("\n".join(report))
