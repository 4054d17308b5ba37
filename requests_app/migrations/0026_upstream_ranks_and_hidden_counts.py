from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("requests_app", "0025_fallbacks_and_token_rates"),
    ]

    operations = [
        migrations.AddField(
            model_name="process",
            name="upstream_rank",
            field=models.PositiveIntegerField(default=0),
        ),
        migrations.AddField(
            model_name="request",
            name="hidden_cached_tokens",
            field=models.PositiveBigIntegerField(default=0),
        ),
        migrations.AddField(model_name="request", name="moved_after", field=models.PositiveIntegerField(default=0)),
    ]
