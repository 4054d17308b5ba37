"""Limits how many passwords may be tried. The counts are in the database, so all web processes share them.

A limit on a name alone would let anyone lock its user out. So a browser in which that user has signed in before has
a count of its own, and one address can use up only a part of what a name is allowed.
"""

import math
import zlib
from dataclasses import dataclass
from datetime import datetime, timedelta

from django.contrib.auth.models import User
from django.db import connection, transaction
from django.db.models import Q, QuerySet
from django.utils.crypto import salted_hmac

from requests_app.core import database
from requests_app.core.errors import ApiError
from requests_app.models import SignInFailure

WINDOW = timedelta(minutes=15)
FOR_NAME_FROM_SOURCE = 10
FOR_NAME = 50
FROM_ADDRESS = 100

_LOCK = zlib.crc32(b"reins sign-in")


@dataclass(frozen=True)
class Attempt:
    name: str
    address: str | None  # None if a proxy hides it. Counting the proxy's own would let one client lock out every name
    browser: str | None  # the id of a browser in which this user has signed in before

    @property
    def source(self) -> str:
        return digest(f"browser {self.browser}" if self.browser else f"address {self.address}")


def require_allowed(attempt: Attempt) -> None:
    now, name, source = database.now(), Q(name=digest(attempt.name)), Q(source=attempt.source)
    limits = [(name & source, FOR_NAME_FROM_SOURCE)]
    if not attempt.browser:
        limits.append((name & Q(is_known_browser=False), FOR_NAME))
        if attempt.address:
            limits.append((source, FROM_ADDRESS))
    times = recent(now).order_by("-at").values_list("at", flat=True)
    if blocking := [at for which, most in limits for at in times.filter(which)[most - 1 : most]]:
        wait = max(1, math.ceil((max(blocking) + WINDOW - now).total_seconds()))
        minutes = math.ceil(wait / 60)
        message = f"Too many sign-ins have failed. Try again in {minutes} minute{'s' * (minutes != 1)}"
        other_way = "." if attempt.browser else ", or use a browser in which you have signed in before."
        raise ApiError("rate_limit_exceeded", message + other_way, retry_after=wait)


@transaction.atomic(savepoint=False)
def begin(attempt: Attempt) -> None:
    """Counts the attempt as failed before its password is checked, so that attempts at one moment cannot all pass."""
    if database.is_postgresql():
        with connection.cursor() as cursor:
            cursor.execute("SELECT pg_advisory_xact_lock(%s)", [_LOCK])
    require_allowed(attempt)
    SignInFailure.objects.create(
        at=database.now(),
        name=digest(attempt.name),
        source=attempt.source,
        is_known_browser=bool(attempt.browser),
        user=User.objects.filter(username=attempt.name).first() if attempt.name.isprintable() else None,
    )


def succeed(attempt: Attempt) -> None:
    """Forgets only this source's failures for the name, so that a user's sign-in gives a guesser no more tries."""
    SignInFailure.objects.filter(name=digest(attempt.name), source=attempt.source).delete()


def forget(user: User) -> int:
    return SignInFailure.objects.filter(user=user).delete()[0]


def recent(now: datetime) -> QuerySet[SignInFailure]:
    return SignInFailure.objects.filter(at__gt=now - WINDOW)


def expired(now: datetime) -> QuerySet[SignInFailure]:
    return SignInFailure.objects.filter(at__lte=now - WINDOW)


def digest(text: str) -> str:
    return salted_hmac("reins sign-in", text.encode(errors="replace"), algorithm="sha256").hexdigest()
