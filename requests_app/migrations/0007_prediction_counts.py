from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("requests_app", "0006_sessions_and_messages"),
    ]

    operations = [
        migrations.AddField(
            model_name="request",
            name="accepted_prediction_tokens",
            field=models.PositiveBigIntegerField(null=True),
        ),
        migrations.AddField(
            model_name="request",
            name="rejected_prediction_tokens",
            field=models.PositiveBigIntegerField(null=True),
        ),
    ]
