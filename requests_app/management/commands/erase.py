from argparse import ArgumentParser
from typing import Any

from django.core.management import CommandError

from requests_app.management import base
from requests_app.operations.erasure.run import Erasure, describe, list_changes
from requests_app.operations.erasure.subjects import Subject


class Command(base.Command):
    help = "Remove a person's texts and name, while the server runs. Counts and costs are kept. It cannot be undone."

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("ids", nargs="*", metavar="ID", help="a request's id")
        parser.add_argument("--end-user", action=base.StoreOnce, metavar="NAME", help="a user of an application")
        parser.add_argument("--sent-by", action=base.StoreOnce, metavar="NAME", help="only this account's end user")
        parser.add_argument("--user", action=base.StoreOnce, metavar="NAME", help="an account, with all that it made")
        parser.add_argument("--dry-run", action="store_true", help="list what would change, and change nothing")
        base.add_note_flag(parser)

    def handle(self, *args: Any, **options: Any) -> None:
        if sum(bool(options[name]) for name in ("ids", "end_user", "user")) != 1:
            raise CommandError("Give one of --end-user, --user and ids.", returncode=2)
        base.require_migrated()
        subject = Subject(options["end_user"], options["user"], options["ids"] or None, options["sent_by"])
        erasure = Erasure(subject, base.shell_actor(options["note"]))
        found = erasure.count() if options["dry_run"] else erasure.run()
        self.stdout.write("\n".join([describe(found), *(list_changes(found) if options["dry_run"] else ())]))
        if found.get("not_found"):
            raise CommandError(f"No request has the id {', '.join(map(repr, found['not_found']))}.")
