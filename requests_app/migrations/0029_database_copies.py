from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("requests_app", "0028_adapters_versions_and_images")]

    operations = [
        migrations.AlterField(
            model_name="auditentry",
            name="action",
            field=models.CharField(
                choices=[
                    ("abort", "Abort"),
                    ("pause", "Pause"),
                    ("resume", "Resume"),
                    ("key_create", "Key created"),
                    ("key_change", "Key changed"),
                    ("key_revoke", "Key revoked"),
                    ("account_change", "User or group changed"),
                    ("export", "Export"),
                    ("prune_start", "Prune started"),
                    ("prune", "Prune ended"),
                    ("batch_cancel", "Batch cancelled"),
                    ("file_delete", "File deleted"),
                    ("webhook_create", "Webhook created"),
                    ("webhook_delete", "Webhook deleted"),
                    ("webhook_resend", "Event sent again"),
                    ("team_create", "Team created"),
                    ("team_change", "Team changed"),
                    ("team_delete", "Team deleted"),
                    ("price_change", "Price changed"),
                    ("erase", "Erasure"),
                    ("sign_in", "Single sign-on"),
                    ("model_pause", "Model paused"),
                    ("model_resume", "Model resumed"),
                    ("model_sleep", "Model put to sleep"),
                    ("model_wake", "Model woken"),
                    ("cache_reset", "Prefix cache cleared"),
                    ("weights_update", "Weights updated"),
                    ("adapter_load", "Adapter loaded"),
                    ("adapter_unload", "Adapter unloaded"),
                    ("database_copy", "Database copied"),
                ],
                max_length=32,
            ),
        ),
    ]
