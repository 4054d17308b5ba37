"""Adds the table of the outputs that an `item_reference` has copied."""

from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("requests_app", "0021_one_card_and_call")]

    operations = [
        migrations.CreateModel(
            name="Reference",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("conversation", models.CharField(max_length=64, null=True)),
                ("item", models.CharField(max_length=64, null=True)),
                ("created_at", models.DateTimeField()),
                ("request", models.ForeignKey("requests_app.request", models.CASCADE, null=True, related_name="+")),
                (
                    "source",
                    models.ForeignKey("requests_app.request", models.CASCADE, related_name="+", db_constraint=False),
                ),
            ],
            options={"default_permissions": ()},
        ),
    ]
