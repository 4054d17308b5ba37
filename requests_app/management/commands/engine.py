from argparse import ArgumentParser, ArgumentTypeError
from typing import Any

from django.conf import settings
from django.core.management import CommandError

from inference.interface.errors import ModelError
from requests_app.core import limits, supervision
from requests_app.management import base
from requests_app.management.engine_flags import add_engine_flags, engine_options
from requests_app.worker import pins
from requests_app.worker.probes import ProbeServer
from requests_app.worker.process import EngineProcess
from requests_app.worker.standby import stand_by


class Command(base.Command):
    help = "Run one engine process: it loads a model, and works through that model's queue."

    def add_arguments(self, parser: ArgumentParser) -> None:
        add_engine_flags(parser)
        names: dict[str, Any] = {"type": _name, "action": "append", "default": [], "metavar": "NAME"}
        parser.add_argument("--alias", **names, help="another name for the model; may be repeated")
        parser.add_argument(
            "--fallback", **names, help="the own name of a model that answers when this one cannot; may be repeated"
        )
        parser.add_argument(
            "--health-port", type=int, metavar="PORT", help="answer /health and /health/live about this engine alone"
        )
        parser.add_argument("--health-host", default="127.0.0.1", metavar="HOST", help="default: %(default)s")

    def handle(self, *args: Any, **options: Any) -> None:
        base.require_migrated()
        try:
            chosen = engine_options(options)
            for flag in "alias", "fallback":
                if chosen.name in options[flag]:
                    raise ModelError(f"--{flag} cannot be {chosen.name}, which is this model's own name.")
            settings.REINS_UPSTREAM_KEY = chosen.upstream_key  # the log masks this, whichever variable it came from
            if supervision.is_standby():
                stand_by(chosen)
                base.require_migrated()  # which may have changed meanwhile
            probes = None if options["health_port"] is None else _listen(options["health_host"], options["health_port"])
            engine = EngineProcess(pins.applied(chosen), options["alias"], options["fallback"])
            if probes:  # Its thread may start only now that the model process has been forked.
                probes.start(lambda: engine.state)
            engine.run()
        except ModelError as error:
            raise CommandError(str(error), returncode=base.EXPLAINED_EXIT) from error


def _listen(host: str, port: int) -> ProbeServer:
    try:
        return ProbeServer(host, port)
    except (OSError, OverflowError, TypeError) as error:
        cause = getattr(error, "strerror", None) or str(error).rstrip(".")
        message = f"Cannot listen on {host}:{port}: {cause}. Choose another --health-host or --health-port."
        raise CommandError(message) from error


def _name(text: str) -> str:
    if not limits.is_name(text):
        raise ArgumentTypeError(f"must have 1 to {limits.NAME_LENGTH} printable characters, not {text!r}")
    return text
