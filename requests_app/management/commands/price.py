from argparse import ArgumentParser
from typing import Any

from django.core.management import CommandError
from django.db import transaction

from requests_app.api.control.teams import PriceBody, PriceSerializer
from requests_app.auth.callers import Actor
from requests_app.core.errors import quoted
from requests_app.management import base, limit_flags
from requests_app.models import Price
from requests_app.operations import teams
from requests_app.reporting.models import ModelNames


class Command(limit_flags.Command):
    help = "Show, set or remove what a million tokens of a model cost. With no arguments, it lists every price."

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("name", nargs="?", metavar="MODEL", help="its name, short name or alias")
        for flag, meaning in [
            ("--input", "for prompt tokens"),
            ("--output", "for generated tokens"),
            ("--cached-input", f"for prompt tokens from the cache. `{limit_flags.NONE}` follows --input"),
        ]:
            parser.add_argument(flag, action=base.StoreOnce, metavar="AMOUNT", help=meaning)
        parser.add_argument("--remove", action="store_true", help="remove the price")
        base.add_note_flag(parser)

    def handle(self, *args: Any, **options: Any) -> None:
        model, given = options["name"], {name: options[name] for name in teams.PRICES if options[name] is not None}
        if model is None and (given or options["remove"]):
            raise CommandError("Give the model's name.", returncode=2)
        if given and options["remove"]:
            raise CommandError("--remove cannot be used with an amount.", returncode=2)
        base.require_migrated()
        actor, prices = base.shell_actor(options["note"]), Price.objects.order_by("model")
        if given:
            _set(model, given, actor)
        if model is not None:
            prices = prices.filter(model=teams.priced_name(model))
            if not prices:
                ModelNames().known(model)
            elif options["remove"]:
                teams.set_price(model, None, actor)
            if not prices or options["remove"]:
                self.stdout.write(f"The model {quoted(model)} has no price.")
                return
        for price in prices:
            self.show(price.model, PriceSerializer(price).data, teams.PRICES)


@transaction.atomic
def _set(model: str, given: dict[str, str], actor: Actor) -> None:
    """The amounts that are not given stay as they are."""
    stored = teams.locked_price(ModelNames().known(model)) or {}
    body: dict[str, Any] = {name: f"{amount:f}" for name, amount in stored.items() if amount is not None}
    body |= {name: None if text == limit_flags.NONE else text for name, text in given.items()}
    values = PriceBody.read(body | {"model": model}).given()
    teams.set_price(values.pop("model"), values, actor)
