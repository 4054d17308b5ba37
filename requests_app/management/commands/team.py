from argparse import ArgumentParser
from typing import Any

from django.contrib.auth.models import User
from django.core.management import CommandError
from django.db import transaction

from requests_app.api.control.teams import NewTeamBody, TeamSerializer
from requests_app.auth.callers import Actor
from requests_app.core.errors import quoted
from requests_app.lifecycle import gate
from requests_app.management import base, limit_flags
from requests_app.models import Team
from requests_app.models.fields import printable
from requests_app.models.teams import LIMITS
from requests_app.operations import teams

Roles = dict[str, bool | None]  # whether each user is to be an admin. None is for one who is to leave


class Command(limit_flags.Command):
    help = "Show, make, change or delete a team. With no arguments, it lists every team."

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("name", nargs="?", metavar="NAME")
        parser.add_argument("--create", action="store_true", help="make the team, unless it exists")
        parser.add_argument("--delete", action="store_true", help="delete the team, if it has never had a key")
        for flag, meaning in [
            ("--member", "make these users ordinary members. A new name creates its user"),
            ("--admin", "make these users its admins"),
            ("--remove", "take these users out, and revoke their keys of the team"),
        ]:
            parser.add_argument(flag, action="extend", nargs="+", default=[], metavar="USER", help=meaning)
        base.add_note_flag(parser)
        limit_flags.add_limit_flags(parser)

    def handle(self, *args: Any, **options: Any) -> None:
        name, limits, roles = options["name"], limit_flags.given_limits(options), _roles(options)
        is_change = bool(limits or roles or options["create"])
        if name is None and (is_change or options["delete"]):
            raise CommandError("Give the team's name, before the flags.", returncode=2)
        if is_change and options["delete"]:
            raise CommandError("--delete cannot be used with flags that make or change a team.", returncode=2)
        base.migrate_if_new()
        actor = base.shell_actor(options["note"])
        if options["delete"]:
            if team := limit_flags.team_named(name):
                teams.delete(team, actor)
            self.stdout.write(f"Deleted the team {team}." if team else f"There was no team {quoted(name)}.")
            return
        for user in options["remove"]:  # A slip would otherwise leave the keys of the one who was meant working.
            if not User.objects.filter(username=printable(user)).exists():
                raise CommandError(f"There is no user {quoted(user)} to remove.")
        if is_change:
            _save(name, limits, roles, options["create"], actor)
        for team in Team.objects.order_by("name") if name is None else [limit_flags.find_team(name)]:
            self.show(team.name, TeamSerializer(team).data, ["members", "admins", *LIMITS, "spent_this_month"])


def _roles(options: dict[str, Any]) -> Roles:
    if both := set(options["remove"]) & {*options["member"], *options["admin"]}:
        raise CommandError(f"{quoted(min(both))} cannot be both added and removed.", returncode=2)
    roles = {"member": False, "admin": True, "remove": None}
    return {user: role for flag, role in roles.items() for user in options[flag]}


@transaction.atomic
def _save(name: str, body: dict[str, Any], roles: Roles, may_create: bool, actor: Actor) -> None:
    gate.lock_exclusive()  # It comes before the team's row, and keeps two commands from both making the team.
    is_new = may_create and not limit_flags.team_named(name)
    team = None if is_new else teams.locked(limit_flags.find_team(name))
    if roles:
        roles = dict(team.memberships.values_list("user__username", "is_admin") if team else ()) | roles
        body = body | teams.people({user: role for user, role in roles.items() if role is not None})
    values = limit_flags.checked(body | {"name": name}, NewTeamBody)
    del values["name"]
    if team:
        teams.change(team, values, actor)
    else:
        teams.create(name, {field: value for field, value in values.items() if value is not None}, actor)
