"""Talks to the OpenID Connect provider through Authlib, which checks the ID token's signature and claims."""

import logging
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import requests
from authlib.integrations.django_client import OAuth
from django.conf import settings

from requests_app.core.errors import ApiError, first_line, quoted
from requests_app.operations.identities import Person

TIMEOUT_SECONDS = 10
DISCOVERY_SECONDS = 3600  # how long the provider's endpoints and keys are remembered

log = logging.getLogger(__name__)


def begin(redirect_uri: str) -> dict[str, str]:
    """Returns the `url` to send the browser to, with the `state`, `nonce` and `code_verifier` that belong to it."""
    with _explaining_failures():
        return _client().create_authorization_url(redirect_uri)


def finish(code: str, redirect_uri: str, code_verifier: str, nonce: str) -> Person:
    """Exchanges the code that the browser has brought back."""
    with _explaining_failures():
        client = _client()
        token = client.fetch_access_token(redirect_uri, code=code, code_verifier=code_verifier)
        if not (claims := client.parse_id_token(token, nonce)):
            raise ValueError("its reply has no ID token")
        # Some providers put only the subject in the ID token.
        wanted = [settings.REINS_OIDC_USERNAME_CLAIM, *[settings.REINS_OIDC_GROUPS_CLAIM] * _uses_groups()]
        if client.server_metadata.get("userinfo_endpoint") and any(_claim(claims, name) is None for name in wanted):
            claims = {**client.userinfo(token={**token, "userinfo": claims}), **claims}
        return person_in(claims)


def person_in(claims: Mapping[str, Any]) -> Person:
    if not isinstance(subject := claims["sub"], str):
        raise ValueError("the claim `sub` is not a text")
    names = (_claim(claims, name) for name in (settings.REINS_OIDC_USERNAME_CLAIM, "email"))
    name = next((each for each in names if each and isinstance(each, str)), "")
    return Person(subject, name, _groups_in(claims) if _uses_groups() else frozenset())


def _uses_groups() -> bool:
    return bool(settings.REINS_OIDC_GROUPS or settings.REINS_OIDC_ALLOWED_GROUPS)


def _groups_in(claims: Mapping[str, Any]) -> frozenset[str]:
    name = settings.REINS_OIDC_GROUPS_CLAIM
    values = _claim(claims, name)
    if values is None and name in claims.get("_claim_names", ()):
        raise ValueError(f"it sent a link in place of the claim `{name}`, as some do for a person with many groups")
    values = [] if values is None else values if isinstance(values, list) else [values]
    if not all(type(value) in (str, int) for value in values):
        raise ValueError(f"the claim `{name}` is neither a text nor a list of texts")
    return frozenset(map(str, values))


def _claim(claims: Any, name: str) -> Any:
    """A name with dots is a path, as in `realm_access.roles`, unless a claim has that very name."""
    if name in claims:
        return claims[name]
    for part in name.split("."):
        claims = claims.get(part) if isinstance(claims, Mapping) else None
    return claims


def _client() -> Any:
    return _discover(int(time.monotonic() // DISCOVERY_SECONDS))


@lru_cache(maxsize=1)
def _discover(period: int) -> Any:
    client: Any = OAuth().register(
        "reins",
        client_id=settings.REINS_OIDC_CLIENT_ID,
        client_secret=settings.REINS_OIDC_CLIENT_SECRET,
        server_metadata_url=f"{settings.REINS_OIDC_ISSUER}/.well-known/openid-configuration",
        client_kwargs={
            "scope": " ".join(dict.fromkeys(["openid", *settings.REINS_OIDC_SCOPES])),
            "code_challenge_method": "S256",
            "default_timeout": TIMEOUT_SECONDS,
        },
    )
    methods = client.load_server_metadata().get("token_endpoint_auth_methods_supported") or ()
    if "client_secret_post" in methods and "client_secret_basic" not in methods:
        client.client_kwargs["token_endpoint_auth_method"] = "client_secret_post"
    return client


@contextmanager
def _explaining_failures() -> Iterator[None]:
    """A provider's reply can be wrong in any way, and the libraries then raise errors of many kinds."""
    try:
        yield
    except Exception as error:
        log.warning("Single sign-on failed: %s: %s", type(error).__name__, first_line(error)[:500])
        if isinstance(error, requests.Timeout):
            message = f"The identity provider did not answer within {TIMEOUT_SECONDS} seconds."
        elif isinstance(error, requests.ConnectionError):
            message = "The identity provider cannot be reached."
        else:
            message = f"The identity provider's answer cannot be used: {quoted(first_line(error))}."
        raise ApiError("upstream_error", message) from None
