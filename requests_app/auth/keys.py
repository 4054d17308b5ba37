"""Issues API keys and browser tokens. Only a hash of each secret is stored."""

import secrets
from datetime import timedelta
from typing import Any

from django.contrib.auth.models import User
from django.utils import timezone

from requests_app.auth.callers import TOKEN_PREFIX, digest
from requests_app.models import ApiKey, BrowserToken


def issue(user: User, name: str, **terms: Any) -> tuple[ApiKey, str]:
    """A new key, and its secret, which is not stored. `terms` are its expiry and its quotas.

    The key cannot jump the queue, unless `terms` give it a `min_priority` that is negative or None.
    """
    terms.setdefault("min_priority", 0)
    secret, public_id = f"reins_{secrets.token_urlsafe(32)}", f"key-{secrets.token_hex(6)}"
    return ApiKey.objects.create(public_id=public_id, user=user, name=name, digest=digest(secret), **terms), secret


def issue_token(user: User, key: ApiKey | None, end_user: str, seconds: int) -> tuple[BrowserToken, str]:
    secret, expires_at = TOKEN_PREFIX + secrets.token_urlsafe(32), timezone.now() + timedelta(seconds=seconds)
    if key and key.expires_at:
        expires_at = min(expires_at, key.expires_at)
    fields = {"digest": digest(secret), "user": user, "key": key, "end_user": end_user, "expires_at": expires_at}
    return BrowserToken.objects.create(**fields), secret
