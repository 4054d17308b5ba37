from argparse import ArgumentParser
from functools import partial
from typing import Any

from django.core.management import CommandError

from requests_app.auth.callers import AbortScope
from requests_app.management import base
from requests_app.models import Request
from requests_app.operations import aborting
from requests_app.operations.selectors import CONDITIONS, Selector


class Command(base.Command):
    help = "Abort the live requests that match every flag. Prints the id and the final token count of each."

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("names", nargs="*", metavar="ID", help="a request's id, or anyone's label")
        parser.add_argument("--all", action="store_true", help="every queued and running request")
        add_selector = partial(parser.add_argument, action=base.StoreOnce, metavar="NAME")
        add_selector("--user")
        add_selector("--key", metavar="KEY_ID")
        add_selector("--end-user")
        add_selector("--model")
        add_selector("--team")
        add_selector("--weight-version", help="requests that have a token from this version")
        for flag in ("--session", "--conversation", "--batch"):
            add_selector(flag, metavar="ID")
        add_selector("--older-than", type=base.duration, metavar="TIME", help="such as 90s or 15m")
        parser.add_argument("--dry-run", action="store_true", help="list what would be stopped, and stop nothing")
        base.add_note_flag(parser)

    def handle(self, *args: Any, **options: Any) -> None:
        conditions = {name: options[name] for name in CONDITIONS if options[name] is not None}
        if bool(options["names"] or conditions) == options["all"]:
            raise CommandError("Give either ids and selectors, or --all.", returncode=2)
        if "older_than" in conditions:
            conditions["older_than"] = conditions["older_than"].total_seconds()
        selector = Selector(options["names"] or None, options["all"], **conditions)
        base.require_migrated()
        for flag, name in selector.unknown_names().items():
            raise CommandError(f"There is no {flag} {name!r}.")
        everyone = AbortScope(Request.objects.all(), Request.objects.all())
        if options["dry_run"]:
            outcome, verb = aborting.dry_run(selector, everyone), "would be aborted"
        else:
            outcome, verb = aborting.abort(selector, everyone, base.shell_actor(options["note"])), "aborted"

        for request in outcome.stopped:
            self.stdout.write(f"{request.public_id} {verb} after {request.completion_tokens} tokens")
        for batch in outcome.cancelled:
            self.stdout.write(f"{batch} {verb.replace('aborted', 'cancelled')}")
        for name, status in outcome.already_finished.items():
            self.stdout.write(f"{name} had already ended: {status}")
        if not options["names"] and not outcome.stopped and not outcome.cancelled:
            self.stdout.write("No request was live." if options["all"] else "No live request matches.")
        if unknown := [name for name in outcome.not_found if name not in outcome.already_finished]:
            which = "that matches the selectors " if conditions else ""
            raise CommandError(f"No request {which}has the id or label {', '.join(map(repr, unknown))}.")
