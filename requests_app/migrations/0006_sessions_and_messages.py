from django.db import migrations, models

import requests_app.models.fields


class Migration(migrations.Migration):
    dependencies = [
        ("requests_app", "0005_blank_quotes"),
    ]

    operations = [
        migrations.AddField(
            model_name="request",
            name="omitted_tools",
            field=requests_app.models.fields.JsonTextField(null=True),
        ),
        migrations.AddField(
            model_name="request",
            name="reasoning_tokens",
            field=models.PositiveBigIntegerField(null=True),
        ),
        migrations.AddField(
            model_name="request",
            name="session",
            field=requests_app.models.fields.AnyTextField(null=True),
        ),
        migrations.AlterField(
            model_name="request",
            name="endpoint",
            field=models.CharField(
                choices=[
                    ("chat", "Chat"),
                    ("completions", "Completions"),
                    ("responses", "Responses"),
                    ("messages", "Messages"),
                ],
                max_length=16,
            ),
        ),
        migrations.AddIndex(
            model_name="request",
            index=models.Index(
                condition=models.Q(("session__isnull", False)),
                fields=["session", "created_at", "id"],
                name="request_session",
            ),
        ),
    ]
