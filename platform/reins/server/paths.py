"""Tells from a call's path what kind of route it is for."""

import re

from django.conf import settings

API = re.compile(settings.API_PATHS)
PAGES = re.compile("^/(account|admin|playground|static|ws)(/|$)")
HEALTH = re.compile("/health(/live)?/?")
_PREFIX = settings.REINS_PATH_PREFIX
UPLOAD = re.compile(rf"({re.escape(_PREFIX)})?/(v1/files|admin/requests_app/(batch|file)/add)/?(\?.*)?".encode())


def without_prefix(path: str) -> str:
    """The proxy strips the prefix. A client that reaches the server directly follows links that still have it."""
    if _PREFIX and f"{path}/".startswith(f"{_PREFIX}/") and not (API.match(path) or PAGES.match(path)):
        return path.removeprefix(_PREFIX) or "/"
    return path
