from django.db import migrations, models

import requests_app.models.fields


class Migration(migrations.Migration):
    dependencies = [
        ("requests_app", "0002_append_only_audit"),
    ]

    operations = [
        migrations.AddField(
            model_name="request",
            name="context_needed",
            field=models.PositiveBigIntegerField(null=True),
        ),
        migrations.AddField(
            model_name="request",
            name="features_needed",
            field=models.PositiveBigIntegerField(null=True),
        ),
        migrations.AddField(
            model_name="request",
            name="weights",
            field=requests_app.models.fields.AnyTextField(null=True),
        ),
    ]
