"""Responses that continue one another share the storage of their messages."""

import django.db.models.deletion
from django.db import migrations, models

import requests_app.models.fields


class Migration(migrations.Migration):
    dependencies = [
        ("requests_app", "0016_rights_that_end"),
    ]

    operations = [
        migrations.CreateModel(
            name="Passage",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("messages", requests_app.models.fields.JsonTextField()),
                ("length", models.PositiveIntegerField()),
                ("history", models.CharField(max_length=64, null=True)),
                (
                    "parent",
                    models.ForeignKey(
                        null=True,
                        on_delete=django.db.models.deletion.DO_NOTHING,
                        related_name="+",
                        to="requests_app.passage",
                    ),
                ),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.AddField(
            model_name="body",
            name="passage",
            field=models.ForeignKey(
                db_index=False,
                null=True,
                on_delete=django.db.models.deletion.DO_NOTHING,
                related_name="+",
                to="requests_app.passage",
            ),
        ),
        migrations.AddIndex(
            model_name="body",
            index=models.Index(condition=models.Q(("passage__isnull", False)), fields=["passage"], name="body_passage"),
        ),
    ]
