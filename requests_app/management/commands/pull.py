from argparse import ArgumentParser
from typing import Any

from django.core.management import CommandError

from inference.interface.errors import ModelError
from requests_app.management import base
from requests_app.management.engine_flags import add_engine_flags, engine_options
from requests_app.worker import pins


class Command(base.Command):
    help = "Download a model's newest commit, for engines to use from their next start. It takes an engine's flags."

    def add_arguments(self, parser: ArgumentParser) -> None:
        add_engine_flags(parser)

    def handle(self, *args: Any, **options: Any) -> None:
        base.require_migrated()
        try:
            before, commit = pins.pull(engine_options(options))
        except ModelError as error:
            raise CommandError(str(error)) from error
        if commit == before:
            self.stdout.write(f"{options['model']} is already at commit {commit}.")
        else:
            moved = f"has moved from commit {before} to" if before else "is at commit"
            self.stdout.write(f"{options['model']} {moved} {commit}. Engines use it from their next start.")
