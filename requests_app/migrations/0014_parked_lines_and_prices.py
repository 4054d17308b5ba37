"""Lines of batches wait for money outside the queue, and a cached price may follow the input's."""

from django.conf import settings
from django.db import migrations, models

import requests_app.models.fields


class Migration(migrations.Migration):
    dependencies = [
        ("requests_app", "0013_sign_on"),
        migrations.swappable_dependency(settings.AUTH_USER_MODEL),
    ]

    operations = [
        migrations.RemoveIndex(
            model_name="request",
            name="request_queued",
        ),
        migrations.RemoveIndex(
            model_name="request",
            name="request_queued_by_user",
        ),
        migrations.AddField(
            model_name="request",
            name="carried_at",
            field=models.DateTimeField(null=True),
        ),
        migrations.AddField(
            model_name="request",
            name="output_limit",
            field=models.PositiveBigIntegerField(null=True),
        ),
        migrations.AddField(
            model_name="request",
            name="parked_at",
            field=models.DateTimeField(null=True),
        ),
        migrations.AlterField(
            model_name="price",
            name="cached_input",
            field=requests_app.models.fields.MoneyField(null=True),
        ),
        migrations.AddIndex(
            model_name="request",
            index=models.Index(
                condition=models.Q(("engine", None), ("finished_at", None), ("parked_at", None)),
                fields=["revision", "-losses", "priority", "turn", "id"],
                name="request_queued",
            ),
        ),
        migrations.AddIndex(
            model_name="request",
            index=models.Index(
                condition=models.Q(("engine", None), ("finished_at", None), ("parked_at", None)),
                fields=["user", "revision", "priority", "turn"],
                name="request_queued_by_user",
            ),
        ),
        migrations.AddIndex(
            model_name="request",
            index=models.Index(
                condition=models.Q(("carried_at__isnull", False)), fields=["carried_at"], name="request_carried"
            ),
        ),
    ]
