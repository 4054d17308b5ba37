"""Each machine generates its own secret key. On PostgreSQL all adopt the first one, so a login works on any of them."""

from django.conf import settings

from reins.environment import is_generated_key
from requests_app.core import database
from requests_app.models import Secret


def share() -> str:
    """Returns the key to use. This machine's is stored if it is the first."""
    if database.is_postgresql() and is_generated_key(settings.SECRET_KEY, settings.REINS_DATA_DIR):
        return Secret.objects.get_or_create({"value": settings.SECRET_KEY}, name="secret key")[0].value
    return settings.SECRET_KEY
