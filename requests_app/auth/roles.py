"""What each permission allows, in the manual's words, and the ready-made group of auditors."""

from typing import Any

from django.apps import AppConfig
from django.contrib.auth.models import Group, Permission
from django.db.models import QuerySet

AUDITORS = "Auditors"
MEANINGS = {
    "view_request": "See the dashboard, and everyone's requests, usage and exports, without texts",
    "view_text": "Read everyone's prompts and outputs",
    "abort_request": "Abort anyone's requests",
    "pause": "Pause and resume, and put a model to sleep",
    "change_weights": "Replace a model's weights",
    "change_adapter": "Load and unload LoRA adapters",
    "view_pause": "List the pauses",
    "view_engine": "See the engines and /metrics",
    "view_apikey": "List any user's keys",
    "add_apikey": "Create keys for any user",
    "change_apikey": "Change any user's keys",
    "revoke_apikey": "Revoke any user's keys",
    "view_team": "List all teams",
    "change_team": "Create, change and delete any team, with its limits",
    "change_price": "Set and remove prices",
    "view_webhook": "List everyone's webhooks and their deliveries",
    "change_webhook": "Delete anyone's webhooks, and send their events again",
    "erase": "Erase a person, and delete anyone's files",
    "view_auditentry": "Read the audit trail",
}


def describe_permissions(app_config: AppConfig, using: str, apps: Any = None, **signal: Any) -> None:
    """Runs after migrating. Django names a permission only as it creates it, so a changed name would reach nobody."""
    if apps is None or "auth" in apps.app_configs:
        for permission in _ours(app_config, using).filter(codename__in=MEANINGS):
            if permission.name != MEANINGS[permission.codename]:
                permission.name = MEANINGS[permission.codename]
                permission.save(update_fields=["name"])


def create_auditors_group(app_config: AppConfig, using: str, apps: Any = None, **signal: Any) -> None:
    """Runs after migrating. Auditors see everything but texts, and change nothing. An existing group is left alone."""
    if apps is None or "auth" in apps.app_configs:
        group, is_new = Group.objects.using(using).get_or_create(name=AUDITORS)
        if is_new:
            viewing = _ours(app_config, using).filter(codename__startswith="view_")
            group.permissions.set(viewing.exclude(codename="view_text"))


def _ours(app_config: AppConfig, using: str) -> QuerySet[Permission]:
    return Permission.objects.using(using).filter(content_type__app_label=app_config.label)
