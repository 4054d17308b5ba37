from argparse import ArgumentParser
from typing import Any

from requests_app.management import base
from requests_app.models import Pause
from requests_app.operations import pauses


class Command(base.Command):
    help = "Refuse new calls, or give an engine no new work, until `reins resume`. Admitted requests still finish."
    change = staticmethod(pauses.pause)
    unchanged = "That was already paused. A note, if you gave one, replaces the earlier note."

    def add_arguments(self, parser: ArgumentParser) -> None:
        scope = parser.add_mutually_exclusive_group()
        scope.add_argument("--all", action="store_true", help="everyone's calls; the default")
        scope.add_argument("--user", action=base.StoreOnce, metavar="NAME")
        scope.add_argument("--key", action=base.StoreOnce, metavar="KEY_ID")
        scope.add_argument("--engine", action=base.StoreOnce, metavar="ENGINE_ID")
        base.add_note_flag(parser)

    def handle(self, *args: Any, **options: Any) -> None:
        base.require_migrated()
        selector = {name: options[name] for name in ("user", "key", "engine") if options[name] is not None}
        if not self.change(selector or {"all": True}, base.shell_actor(options["note"])):
            self.stdout.write(self.unchanged)
        self.stdout.write(f"Paused now: {', '.join(map(str, Pause.in_force())) or 'nothing'}.")
