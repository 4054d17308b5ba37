from django.db import migrations, models

import requests_app.models.fields


class Migration(migrations.Migration):
    dependencies = [
        ("requests_app", "0003_request_weights"),
    ]

    operations = [
        migrations.AddField(
            model_name="process",
            name="card",
            field=models.TextField(null=True),
        ),
        migrations.AddField(
            model_name="process",
            name="context",
            field=models.PositiveBigIntegerField(null=True),
        ),
        migrations.AddField(
            model_name="process",
            name="features",
            field=models.PositiveBigIntegerField(null=True),
        ),
        migrations.AddField(
            model_name="process",
            name="weights",
            field=requests_app.models.fields.AnyTextField(null=True),
        ),
        migrations.CreateModel(
            name="Pin",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("model", requests_app.models.fields.AnyTextField()),
                ("revision", requests_app.models.fields.AnyTextField()),
                ("commit", models.CharField(max_length=64)),
            ],
            options={
                "default_permissions": (),
                "constraints": [models.UniqueConstraint(fields=("model", "revision"), name="pin_is_unique")],
            },
        ),
    ]
