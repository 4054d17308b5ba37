"""The keys that users make for themselves. None may be a way around a limit that someone else has set."""

from datetime import timedelta

from django.conf import settings
from django.contrib.auth.models import User
from django.db import transaction
from django.db.models import Max, Q, QuerySet
from django.utils import timezone

from requests_app.auth.callers import Actor
from requests_app.core.errors import ApiError, invalid
from requests_app.models import ApiKey, Pause, Team
from requests_app.models.teams import LIMITS
from requests_app.operations import key_changes

RENEWALS_PER_DAY = 5  # A revoked key stays in the database, so a user may replace all of theirs only this often.


def teams_of(user: User) -> QuerySet[Team]:
    return Team.objects.filter(memberships__user=user).order_by("name")


def newest(user: User) -> int:
    return user.api_keys.aggregate(pk=Max("pk", default=0))["pk"]


@transaction.atomic(savepoint=False)
def create(user: User, name: str, team: Team | None, seen: int, actor: Actor) -> tuple[ApiKey, str]:
    """`seen` is what `newest` was when the form was shown, so a form that is sent twice makes only one key."""
    list(User.objects.filter(pk=user.pk).select_for_update(no_key=True).values_list("pk"))
    if seen != newest(user):
        message = "A key has been made since this form was shown, so no other was made."
        raise ApiError("idempotency_key_reused", f"{message} If you missed its secret, revoke it and make a new one.")
    _require_allowed(user, team)
    values = {"name": name, "expires_at": timezone.now() + timedelta(days=settings.REINS_OWN_KEY_DAYS)}
    return key_changes.create(user.get_username(), values | ({"team": team} if team else {}), actor)


def refusals(user: User) -> dict[Team | None, str | None]:
    """For each team that the user could choose, or for no team, why they may not make a key for it, if so."""
    teams: list[Team | None] = list(teams_of(user))
    found: dict[Team | None, str | None] = dict.fromkeys(teams or [None])
    for team in found:
        try:
            _require_allowed(user, team)
        except ApiError as error:
            found[team] = error.message
    return found


def lifted_limits(key: ApiKey) -> dict[str, int | None]:
    """For each limit of the key that a self-made key would not have, the value that lifts it."""
    lifted: dict[str, int | None] = {name: None for name in LIMITS if getattr(key, name) is not None}
    lifted.pop("min_priority", None)
    usual = max(0, (key.team and key.team.min_priority) or 0)
    return lifted | ({"min_priority": usual} if (key.min_priority or 0) > usual else {})


def _require_allowed(user: User, team: Team | None) -> None:
    _require_team(user, team)
    _require_no_limits(user, team)
    _require_room(user)


def _require_team(user: User, team: Team | None) -> None:
    teams = list(teams_of(user))
    if team not in teams and (team or teams):
        raise invalid("team", "must be one of your teams")
    # Otherwise whoever leaves a team would leave its limits behind.
    if not team and (settings.REINS_OWN_KEYS_NEED_TEAM or user.api_keys.exclude(team=None).exists()):
        raise _refusal("Your keys must belong to a team, and you are in none. Ask a team's admin to add you.")


def _require_no_limits(user: User, team: Team | None) -> None:
    """A second key would double a limit of the first. Revoked keys count too, since users revoke their own."""
    if Pause.objects.filter(Q(user=user) | Q(key__user=user)).exists():
        raise _refusal("An operator has paused you or one of your keys, so you cannot make a key just now.")
    for key in user.api_keys.filter(team=team).select_related("team"):
        if lifted_limits(key):
            who = f"an admin of {team}" if team else "an operator"
            cure = f"Ask {who} for a key, or to clear those limits."
            raise _refusal(f"Your key {key} has limits of its own, which a new key would escape. {cure}")


def _require_room(user: User) -> None:
    most = settings.REINS_OWN_KEYS
    if ApiKey.objects.working().filter(user=user).count() >= most:
        raise _refusal(f"You may have {most} working key{'s' * (most != 1)}. Revoke one first.")
    if user.api_keys.filter(created_at__gt=timezone.now() - timedelta(days=1)).count() >= RENEWALS_PER_DAY * most:
        raise _refusal(f"You may make {RENEWALS_PER_DAY * most} keys in 24 hours. Try again later.")


def _refusal(message: str) -> ApiError:
    return ApiError("permission_denied", message)
