import django.db.models.deletion
from django.conf import settings
from django.db import migrations, models

import requests_app.models.fields


class Migration(migrations.Migration):
    dependencies = [
        ("requests_app", "0017_passages"),
        migrations.swappable_dependency(settings.AUTH_USER_MODEL),
    ]

    operations = [
        migrations.AddField(model_name="request", name="continues", field=models.CharField(max_length=64, null=True)),
        migrations.AddIndex(
            model_name="request",
            index=models.Index(
                condition=models.Q(continues__isnull=False), fields=["continues"], name="request_continues"
            ),
        ),
        migrations.AddField(
            model_name="pause",
            name="author",
            field=models.ForeignKey(
                null=True, on_delete=django.db.models.deletion.PROTECT, related_name="+", to=settings.AUTH_USER_MODEL
            ),
        ),
        migrations.CreateModel(
            name="Mention",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("path", requests_app.models.fields.JsonTextField(null=True)),
                ("is_subject", models.BooleanField(default=True)),
                ("end_user", requests_app.models.fields.AnyTextField(null=True)),
                ("request", requests_app.models.fields.AnyTextField(null=True)),
                (
                    "conversation",
                    models.ForeignKey(
                        null=True,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="+",
                        to="requests_app.conversation",
                    ),
                ),
                (
                    "entry",
                    models.ForeignKey(
                        null=True,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="mentions",
                        to="requests_app.auditentry",
                    ),
                ),
                (
                    "user",
                    models.ForeignKey(
                        db_constraint=False,
                        null=True,
                        on_delete=django.db.models.deletion.DO_NOTHING,
                        related_name="+",
                        to=settings.AUTH_USER_MODEL,
                    ),
                ),
            ],
            options={
                "default_permissions": (),
                "indexes": [
                    models.Index(
                        condition=models.Q(("end_user__isnull", False)), fields=["end_user"], name="mention_end_user"
                    ),
                    models.Index(
                        condition=models.Q(("request__isnull", False)), fields=["request"], name="mention_request"
                    ),
                ],
            },
        ),
    ]
