"""Drops the second copy of a card, and gives the column of `call` its name."""

from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("requests_app", "0020_convert_stored_forms"),
    ]

    operations = [
        migrations.RemoveField(
            model_name="modelrevision",
            name="card",
        ),
        migrations.AlterField(
            model_name="request",
            name="call",
            field=models.UUIDField(null=True),
        ),
    ]
