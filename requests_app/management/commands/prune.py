from argparse import ArgumentParser
from functools import partial
from typing import Any

from django.core.management import CommandError

from requests_app.core.supervision import Shutdown
from requests_app.management import base
from requests_app.operations import retention


class Command(base.Command):
    help = "Blank the texts of old requests, or delete their records, while the server runs. Usage totals are kept."

    def add_arguments(self, parser: ArgumentParser) -> None:
        age = partial(base.duration, needs_unit=True)  # A bare 30 might be meant as days.
        parser.add_argument("--older-than", required=True, type=age, metavar="TIME", help="since they ended, as in 30d")
        parser.add_argument("--delete", action="store_true", help="delete the records, and not only their texts")
        parser.add_argument("--dry-run", action="store_true", help="count them, and change nothing")
        base.add_note_flag(parser)

    def handle(self, *args: Any, **options: Any) -> None:
        base.require_migrated()
        age, delete = options["older_than"], options["delete"]
        stop = Shutdown()
        if options["dry_run"]:
            verb, count = "Would delete" if delete else "Would blank the texts of", retention.count(age, delete)
        else:
            stop.on_signals()
            verb = "Deleted" if delete else "Blanked the texts of"
            count = retention.prune(age, delete, base.shell_actor(options["note"]), lambda: stop.asked)
        self.stdout.write(f"{verb} {count} request{'' if count == 1 else 's'}.")
        if stop.asked:
            raise CommandError("Stopped early. Run it again to finish.")
