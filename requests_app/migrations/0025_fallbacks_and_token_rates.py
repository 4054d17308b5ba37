"""Adds fallbacks to engines and requests, and the quota of tokens a minute."""

from django.conf import settings
from django.db import migrations, models

import requests_app.models.fields


class Migration(migrations.Migration):
    dependencies = [
        ("requests_app", "0024_derived_events"),
        migrations.swappable_dependency(settings.AUTH_USER_MODEL),
    ]

    operations = [
        migrations.CreateModel(
            name="RecentTokens",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("kind", models.CharField(max_length=8)),
                ("owner", models.BigIntegerField()),
                ("second", models.BigIntegerField()),
                ("of_lines", models.BooleanField()),
                ("tokens", models.BigIntegerField()),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.AddField(
            model_name="apikey",
            name="tokens_per_minute",
            field=models.PositiveBigIntegerField(blank=True, help_text="In and out, in any 60 s.", null=True),
        ),
        migrations.AddField(
            model_name="process",
            name="fallbacks",
            field=requests_app.models.fields.JsonTextField(null=True),
        ),
        migrations.AddField(
            model_name="request",
            name="declined_at",
            field=models.DateTimeField(null=True),
        ),
        migrations.AddField(
            model_name="request",
            name="fallbacks",
            field=requests_app.models.fields.JsonTextField(null=True),
        ),
        migrations.AddField(
            model_name="team",
            name="tokens_per_minute",
            field=models.PositiveBigIntegerField(blank=True, help_text="In and out, in any 60 s.", null=True),
        ),
        migrations.AddIndex(
            model_name="request",
            index=models.Index(
                condition=models.Q(("engine", None), ("fallbacks__isnull", False), ("finished_at", None)),
                fields=["declined_at"],
                name="request_fallbacks",
            ),
        ),
        migrations.AddConstraint(
            model_name="recenttokens",
            constraint=models.UniqueConstraint(
                fields=("kind", "owner", "second", "of_lines"), name="recent_tokens_are_unique"
            ),
        ),
    ]
