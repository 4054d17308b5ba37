"""Gives keys their makers, sign-ins their ends, and idempotency keys their owners."""

import hashlib
from datetime import timedelta
from typing import Any

import django.db.models.deletion
from django.conf import settings
from django.db import migrations, models
from django.db.models import Q

import requests_app.models.fields


def find_makers(apps: Any, schema_editor: Any) -> None:
    """The audit trail says who made each key, and with which key."""
    keys, entries, webhooks = (
        apps.get_model("requests_app", name).objects for name in ("ApiKey", "AuditEntry", "Webhook")
    )
    may_read = Q(user_permissions__codename="view_text") | Q(groups__permissions__codename="view_text")
    readers = set(
        apps.get_model("auth", "User").objects.filter(Q(is_superuser=True) | may_read).values_list("pk", flat=True)
    )
    makers: dict[int, set[int]] = {}
    made = entries.filter(action="key_create", user__isnull=False).order_by("pk")
    for maker, made_with, selector in list(made.values_list("user", "key", "selector")):
        if key := keys.filter(public_id=selector.get("key")).first():
            makers[key.pk] = {maker, *makers.get(made_with, ())} - {key.user_id}
            keys.filter(pk=key.pk).update(makers=sorted(makers[key.pk]) or None)
            if makers[key.pk] - readers:
                webhooks.filter(key=key, scope="own").update(key_only=True)


def date_sign_ins(apps: Any, schema_editor: Any) -> None:
    identities, lifetime = (
        apps.get_model("requests_app", "Identity").objects,
        timedelta(seconds=settings.REINS_OIDC_SESSION_SECONDS),
    )
    for pk, linked_at, last_login in list(identities.values_list("pk", "created_at", "user__last_login")):
        identities.filter(pk=pk).update(expires_at=last_login + lifetime if last_login else linked_at)


def hash_idempotency_keys(apps: Any, schema_editor: Any) -> None:
    """A team's had the team's primary key after a line break."""
    known, requests = (apps.get_model("requests_app", name).objects for name in ("IdempotencyKey", "Request"))
    for pk, stored, started in list(known.values_list("pk", "key", "requests")):
        header, _, team = stored.partition("\n")
        api_key = requests.filter(pk__in=started[:1]).values_list("key", flat=True).first()
        digest = hashlib.sha256(header.encode(errors="replace")).hexdigest()
        known.filter(pk=pk).update(key=digest, team=int(team or 0), api_key=api_key)


class Migration(migrations.Migration):
    dependencies = [
        ("requests_app", "0015_prices_and_short_names"),
        migrations.swappable_dependency(settings.AUTH_USER_MODEL),
    ]

    operations = [
        migrations.RemoveConstraint(
            model_name="idempotencykey",
            name="idempotency_key_is_unique",
        ),
        migrations.AddField(
            model_name="apikey",
            name="makers",
            field=requests_app.models.fields.JsonTextField(editable=False, null=True),
        ),
        migrations.AddField(
            model_name="idempotencykey",
            name="api_key",
            field=models.ForeignKey(
                db_index=False,
                null=True,
                on_delete=django.db.models.deletion.CASCADE,
                related_name="+",
                to="requests_app.apikey",
            ),
        ),
        migrations.AddField(
            model_name="idempotencykey",
            name="team",
            field=models.BigIntegerField(default=0),
        ),
        migrations.AddField(
            model_name="identity",
            name="expires_at",
            field=models.DateTimeField(null=True, verbose_name="groups count until"),
        ),
        migrations.AddField(
            model_name="identity",
            name="refused_at",
            field=models.DateTimeField(null=True),
        ),
        migrations.AddField(
            model_name="request",
            name="blank_after",
            field=models.PositiveIntegerField(null=True),
        ),
        migrations.AddField(
            model_name="webhook",
            name="key_only",
            field=models.BooleanField(default=False),
        ),
        migrations.AddIndex(
            model_name="request",
            index=models.Index(
                condition=models.Q(("blank_after__isnull", False), ("blanked_at", None)),
                fields=["finished_at"],
                name="request_unstored",
            ),
        ),
        migrations.AddConstraint(
            model_name="idempotencykey",
            constraint=models.UniqueConstraint(
                fields=("user", "end_user", "key", "team"), name="idempotency_key_is_unique"
            ),
        ),
        migrations.RunPython(find_makers),
        migrations.RunPython(date_sign_ins),
        migrations.RunPython(hash_idempotency_keys),
    ]
