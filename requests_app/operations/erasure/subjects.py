"""Whom or what to erase."""

from dataclasses import dataclass

from django.contrib.auth.models import User

from requests_app.auth.callers import Actor
from requests_app.core.errors import ApiError, invalid, quoted
from requests_app.models import AuditEntry, Mention

KINDS = ("end_user", "user", "req_ids")


@dataclass(frozen=True)
class Subject:
    """Exactly one of the first three fields is given."""

    end_user: str | None = None
    user: str | None = None
    req_ids: list[str] | None = None
    sent_by: str | None = None  # Two applications may have the same name for different people. This chooses one.

    def __post_init__(self) -> None:
        given = [name for name in KINDS if getattr(self, name) is not None]
        if not given:
            raise ApiError("missing_field", "Send one of `end_user`, `user` and `req_ids`.", "end_user")
        if len(given) > 1:
            raise invalid(given[1], f"cannot be sent with `{given[0]}`")
        if not getattr(self, given[0]):
            raise invalid(given[0], "is empty")
        if self.sent_by is not None and not self.end_user:
            raise invalid("sent_by", "needs `end_user`")

    @property
    def kind(self) -> str:
        return next(name for name in KINDS if getattr(self, name))

    def find_user(self, actor: Actor) -> User | None:
        """The account to erase. One that has been deleted is returned unsaved, with the primary key that it had."""
        if self.user is None:
            return None
        user = _account(self.user, "user")
        if user == actor.user:
            raise invalid("user", "is you. Ask another operator, or use `reins erase`")
        eraser = None if actor.user and actor.user.is_superuser else actor.user
        if eraser and (user.is_superuser or not eraser.has_perms(user.get_all_permissions())):
            message = f"{user} has permissions that you lack, so you may not erase them."
            raise ApiError("permission_denied", message, "user")
        return user

    def find_sender(self) -> User | None:
        return None if self.sent_by is None else _account(self.sent_by, "sent_by")


def _account(name: str, param: str) -> User:
    if name.isprintable() and (user := User.objects.filter(username=name).first()):
        return user
    deletions = AuditEntry.objects.filter(
        action=AuditEntry.Action.ACCOUNT_CHANGE, selector={"user": name}, result={"deleted": True}
    )
    if pk := Mention.objects.filter(entry__in=deletions).values_list("user", flat=True).first():
        return User(pk=pk, username=name)
    raise invalid(param, f"is {quoted(name)}, and there is no such user")
