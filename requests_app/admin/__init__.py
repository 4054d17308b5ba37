from django.contrib import admin

from requests_app.admin import (  # noqa: F401
    accounts,
    audit,
    batches,
    controls,
    conversations,
    engines,
    erasure,
    files,
    identities,
    keys,
    pauses,
    prices,
    requests,
    teams,
    usage,
    webhooks,
)
from requests_app.admin.site import ConsoleSite

# The default site is kept, with whatever other apps have registered on it, and only its behaviour is replaced.
admin.site.__class__ = ConsoleSite
