from django.db import migrations, models


class Migration(migrations.Migration):
    """Frees the name `batch` in Python. The column keeps its name, so processes of earlier releases go on working."""

    dependencies = [("requests_app", "0008_several_models")]

    operations = [
        migrations.SeparateDatabaseAndState(
            state_operations=[
                migrations.RemoveField("request", "batch"),
                migrations.AddField("request", "call", models.UUIDField(db_column="batch", null=True)),
            ]
        )
    ]
