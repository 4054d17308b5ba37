from argparse import ArgumentParser
from typing import Any

from django.conf import settings
from django.core.management import CommandError

from inference.interface.errors import ModelError
from requests_app.core import supervision
from requests_app.management import base
from requests_app.management.engine_flags import add_engine_flags, engine_options
from requests_app.worker import pins
from requests_app.worker.process import EngineProcess
from requests_app.worker.standby import stand_by


class Command(base.Command):
    help = "Run one engine process: it loads a model, and works through that model's queue."

    def add_arguments(self, parser: ArgumentParser) -> None:
        add_engine_flags(parser)

    def handle(self, *args: Any, **options: Any) -> None:
        base.require_migrated()
        try:
            chosen = engine_options(options)
            settings.REINS_UPSTREAM_KEY = chosen.upstream_key  # the log masks this, whichever variable it came from
            if supervision.is_standby():
                stand_by(chosen)
                base.require_migrated()  # which may have changed meanwhile
            EngineProcess(pins.applied(chosen)).run()
        except ModelError as error:
            raise CommandError(str(error), returncode=base.EXPLAINED_EXIT) from error
