"""API keys and browser tokens. A secret is random and long, so a plain hash protects it and can be looked up."""

import hashlib
import secrets
import time
from datetime import timedelta
from typing import Any

from django.contrib.auth.models import User
from django.db import connection
from django.db.models import Q
from django.utils import timezone

from requests_app.core.writer import writer
from requests_app.models import ApiKey, BrowserToken
from requests_app.models.keys import QUOTAS

TOKEN_PREFIX = "reinstoken_"
USE_PRECISION_SECONDS = 60

_FIND = f"""
    SELECT is_superuser, username, api_key.id, public_id, user_id, {", ".join(QUOTAS)}
    FROM {ApiKey._meta.db_table} AS api_key JOIN auth_user ON auth_user.id = user_id
    WHERE digest = %s AND revoked_at IS NULL AND is_active AND (expires_at IS NULL OR expires_at > %s)
"""
_noted_at: dict[int, float] = {}  # when this process last recorded a use of each key


def issue(user: User, name: str, **terms: Any) -> tuple[ApiKey, str]:
    """A new key, and its secret, which is not stored. `terms` are its expiry and its quotas."""
    secret, public_id = f"reins_{secrets.token_urlsafe(32)}", f"key-{secrets.token_hex(6)}"
    return ApiKey.objects.create(public_id=public_id, user=user, name=name, digest=_digest(secret), **terms), secret


def find(secret: str) -> ApiKey | None:
    """Every call does this, so it is plain SQL. The key and its user load their other fields when asked for them."""
    with connection.cursor() as cursor:
        cursor.execute(_FIND, [_digest(secret), connection.ops.adapt_datetimefield_value(timezone.now())])
        if (row := cursor.fetchone()) is None:
            return None
    is_superuser, name, *values = row
    key = ApiKey.from_db(connection.alias, ["id", "public_id", "user_id", *QUOTAS], values)
    known = {"id": key.user_id, "is_superuser": bool(is_superuser), "username": name, "is_active": True}
    key.user = User.from_db(connection.alias, list(known), list(known.values()))
    return key


def note_use(key: ApiKey) -> None:
    """Update `last_used_at` now and then. It does not wait for the write, and ignores a failure."""
    now = time.monotonic()
    if key.pk not in _noted_at or now - _noted_at[key.pk] > USE_PRECISION_SECONDS:
        _noted_at[key.pk] = now
        writer.submit(lambda: ApiKey.objects.filter(pk=key.pk).update(last_used_at=timezone.now()))


def issue_token(user: User, key: ApiKey | None, end_user: str, seconds: int) -> tuple[BrowserToken, str]:
    secret, expires_at = TOKEN_PREFIX + secrets.token_urlsafe(32), timezone.now() + timedelta(seconds=seconds)
    if key and key.expires_at:
        expires_at = min(expires_at, key.expires_at)
    fields = {"digest": _digest(secret), "user": user, "key": key, "end_user": end_user, "expires_at": expires_at}
    return BrowserToken.objects.create(**fields), secret


def find_token(secret: str) -> BrowserToken | None:
    has_working_issuer = Q(key=None, user__is_active=True, user__is_staff=True) | Q(key__in=ApiKey.objects.working())
    tokens = BrowserToken.objects.filter(has_working_issuer, digest=_digest(secret), expires_at__gt=timezone.now())
    return tokens.select_related("user", "key").first()


def _digest(secret: str) -> str:
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()
