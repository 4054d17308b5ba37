"""The flags that limit a key or a team. They are read as REST's fields are, so the same rules apply."""

import re
import shlex
from argparse import ArgumentParser
from collections.abc import Iterable, Mapping
from typing import Any

from django.core.management import CommandError

from requests_app.core.errors import ApiError, quoted
from requests_app.management import base
from requests_app.models import Team
from requests_app.models.fields import printable
from requests_app.models.teams import LIMITS

NONE = "none"  # as the value of a flag, it is REST's null
_METAVARS = {"models": "NAME,…", "budget_per_month": "AMOUNT"}
# Lifting `min_priority` gives the right to jump the queue, which nobody should get by the way.
_CLEARED = dict.fromkeys(name for name in LIMITS if name != "min_priority")


class Command(base.Command):
    """A command whose flags are named like the fields of a body. Its errors name the flags."""

    def execute(self, *args: Any, **options: Any) -> Any:
        try:
            return super().execute(*args, **options)
        except CommandError as error:
            fields = "|".join(name for name in options if name != "name")
            message = re.sub(f"`({fields})`", lambda found: flag_of(found[1]), str(error))
            raise CommandError(message, returncode=error.returncode) from None

    def show(self, name: str, values: Mapping[str, Any], fields: Iterable[str]) -> None:
        """Writes one line, with the fields that have a value."""
        texts = {each: ",".join(v) if isinstance(v := values[each], list) else v for each in fields}
        pairs = [f"{each}={shlex.quote(str(text))}" for each, text in texts.items() if text is not None]
        self.stdout.write(printable(" ".join([name, *pairs])) or "")


def flag_of(field: str) -> str:
    return f"--{field.replace('_', '-')}"


def add_limit_flags(parser: ArgumentParser, can_clear: bool = True) -> None:
    group = parser.add_argument_group("limits", f"The value `{NONE}` lifts a limit.")
    for name in LIMITS:
        field: Any = Team._meta.get_field(name)
        group.add_argument(flag_of(name), action=base.StoreOnce, metavar=_METAVARS.get(name, "N"), help=field.help_text)
    if can_clear:
        group.add_argument("--clear", action="store_true", help="Lift all others, except --min-priority.")


def given_limits(options: Mapping[str, Any]) -> dict[str, Any]:
    """As a body would have them."""
    given = {name: _as_json(name, options[name]) for name in LIMITS if options[name] is not None}
    return (_CLEARED if options.get("clear") else {}) | given


def checked(body: dict[str, Any], kind: Any) -> dict[str, Any]:
    """The values that a kind of `Body` reads. A null stays, as None."""
    return dict.fromkeys(body) | kind.read(body).given()


def team_named(name: str) -> Team | None:
    return Team.objects.filter(name=printable(name)).first()


def find_team(name: str) -> Team:
    if team := team_named(name):
        return team
    raise ApiError("not_found", f"There is no team {quoted(name)}. Make it with `reins team NAME --create`.")


def _as_json(name: str, text: str) -> Any:
    if text == NONE:
        return None
    if name == "models":
        return [each.strip() for each in text.split(",")]
    return int(text) if re.fullmatch("-?[0-9]{1,30}", text) else text
