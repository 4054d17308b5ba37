"""API keys. A secret is random and long, so a plain hash protects it and can be looked up."""

import hashlib
import secrets

from django.contrib.auth.models import User
from django.db.models import QuerySet
from django.utils import timezone

from requests_app.models import ApiKey


def issue(user: User, name: str) -> tuple[ApiKey, str]:
    """A new key, and its secret, which is not stored."""
    secret = f"reins_{secrets.token_urlsafe(32)}"
    key = ApiKey.objects.create(public_id=f"key-{secrets.token_hex(6)}", user=user, name=name, digest=_digest(secret))
    return key, secret


def find(secret: str) -> ApiKey | None:
    usable = ApiKey.objects.filter(revoked_at=None, user__is_active=True)
    return usable.select_related("user").filter(digest=_digest(secret)).first()


def revoke(keys: QuerySet[ApiKey]) -> int:
    return keys.filter(revoked_at=None).update(revoked_at=timezone.now())


def _digest(secret: str) -> str:
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()
