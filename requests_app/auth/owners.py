"""Finds whose share of the threads and the writer a call uses, before the call is given any of them."""

from collections.abc import Callable

from requests_app.auth.callers import Caller, digest
from requests_app.core import threads
from requests_app.core.sharing import owner

REMEMBERED = 10_000

# The user of each credential that has worked, by its digest. It grants nothing, as each call still authenticates.
_users: dict[str, int] = {}


async def identify(credential: str, authenticate: Callable[[], Caller]) -> None:
    """Charges the rest of this task to the credential's user. It raises what `authenticate` raises.

    Only a credential that is new to this process is looked up here, so a flood of bad ones delays no known caller.
    """
    if (user := _users.get(key := digest(credential))) is None:
        user = (await threads.authentication.run(authenticate)).user.pk
        if len(_users) >= REMEMBERED:
            _users.clear()
        _users[key] = user
    owner.set(user)


def forget(credential: str) -> None:
    """Stops charging a user for a credential that no longer works."""
    _users.pop(digest(credential), None)
