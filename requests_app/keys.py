"""API keys. A secret is random and long, so a plain hash protects it and can be looked up."""

import hashlib
import secrets

from django.contrib.auth.models import User
from django.db import connection
from django.db.models import QuerySet
from django.utils import timezone

from requests_app.models import ApiKey

_FIND = f"""
    SELECT api_key.id, user_id, is_superuser, username
    FROM {ApiKey._meta.db_table} AS api_key JOIN auth_user ON auth_user.id = user_id
    WHERE digest = %s AND revoked_at IS NULL AND is_active
"""


def issue(user: User, name: str) -> tuple[ApiKey, str]:
    """A new key, and its secret, which is not stored."""
    secret = f"reins_{secrets.token_urlsafe(32)}"
    key = ApiKey.objects.create(public_id=f"key-{secrets.token_hex(6)}", user=user, name=name, digest=_digest(secret))
    return key, secret


def find(secret: str) -> ApiKey | None:
    """Every call does this, so it is plain SQL. The key and its user load their other fields when asked for them."""
    with connection.cursor() as cursor:
        cursor.execute(_FIND, [_digest(secret)])
        if (row := cursor.fetchone()) is None:
            return None
    key_id, user_id, is_superuser, name = row
    key = ApiKey.from_db(connection.alias, ["id", "user_id"], [key_id, user_id])
    known = {"id": user_id, "is_superuser": bool(is_superuser), "username": name, "is_active": True}
    key.user = User.from_db(connection.alias, list(known), list(known.values()))
    return key


def revoke(keys: QuerySet[ApiKey]) -> int:
    return keys.filter(revoked_at=None).update(revoked_at=timezone.now())


def _digest(secret: str) -> str:
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()
