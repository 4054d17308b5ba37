"""The other users who may know a key's secret. The key never gives them more than they have themselves.

That is worked out at each call, so nothing has to be revoked when a maker loses a right.
"""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

from django.contrib.auth.models import User

from requests_app.auth.grants import granted
from requests_app.models import Identity, Membership

_READING = {"requests_app.view_request", "requests_app.view_text"}


@dataclass(frozen=True)
class Makers:
    """The users who may know a key's secret, and their current rights.

    With no makers, everything is allowed and nothing is read.
    """

    pks: Collection[int]

    def can(self, permission: str) -> bool:
        return all(user and user.has_perm(f"requests_app.{permission}") for user in self._users)

    @cached_property
    def may_read_everything(self) -> bool:
        """A claim does not count here, or a key's user would lose sight of their work whenever its maker went home."""
        return all(
            user and (user.is_superuser or granted(user.pk, lasting_only=True) >= _READING) for user in self._users
        )

    def may_manage(self, teams: Collection[int]) -> list[int]:
        """Those of the teams that every maker is an admin of, or could make themselves one."""
        kept = list(teams)
        for user in self._users if kept else ():
            if user is None:
                return []
            if not user.has_perm("requests_app.change_team"):
                own = set(Membership.objects.filter(user=user, is_admin=True).values_list("team", flat=True))
                kept = [team for team in kept if team in own]
        return kept

    @cached_property
    def _users(self) -> list[User | None]:
        """The makers, with None for each one who is disabled or suspended."""
        if not self.pks:
            return []
        working = User.objects.filter(is_active=True).exclude(pk__in=Identity.objects.refused().values("user"))
        return list(map(working.in_bulk(self.pks).get, self.pks))
