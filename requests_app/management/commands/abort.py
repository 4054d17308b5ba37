import getpass
import os
from argparse import ArgumentParser
from typing import Any

from django.core.management import CommandError

from requests_app import aborting, lifecycle
from requests_app.changes import Cause
from requests_app.management import base
from requests_app.models import Request


class Command(base.Command):
    help = "Abort requests. Prints the id and the final token count of each one stopped."

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("names", nargs="*", metavar="ID", help="a request's id, or anyone's label")
        parser.add_argument("--all", action="store_true", help="every queued and running request")
        parser.add_argument("--note", default="", help="why, for the record")

    def handle(self, *args: Any, **options: Any) -> None:
        if bool(options["names"]) == options["all"]:
            raise CommandError("Give either ids or --all.", returncode=2)
        base.require_migrated()
        cause = Cause(Request.Reason.REQUESTED, Request.Via.CLI, by=_system_account(), note=options["note"])
        everyone = Request.objects.all()
        if options["all"]:
            outcome = aborting.Outcome(lifecycle.abort(everyone, cause))
        else:
            outcome = aborting.abort_named(options["names"], everyone, everyone, cause)

        for request in outcome.stopped:
            self.stdout.write(f"{request.public_id} aborted after {request.completion_tokens} tokens")
        for name, status in outcome.already_finished.items():
            self.stdout.write(f"{name} had already ended: {status}")
        if options["all"] and not outcome.stopped:
            self.stdout.write("No request was live.")
        if unknown := [name for name in outcome.not_found if name not in outcome.already_finished]:
            raise CommandError(f"No request has the id or label {', '.join(map(repr, unknown))}.")


def _system_account() -> str:
    try:
        return os.environ.get("SUDO_USER") or getpass.getuser()
    except (KeyError, OSError):  # a container may run under a number with no name
        return f"uid {os.getuid()}"
