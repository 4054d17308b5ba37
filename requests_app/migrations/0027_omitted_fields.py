from django.db import migrations

from requests_app.models.fields import JsonTextField


class Migration(migrations.Migration):
    dependencies = [
        ("requests_app", "0026_upstream_ranks_and_hidden_counts"),
    ]

    operations = [
        migrations.AddField(model_name="request", name="omitted_fields", field=JsonTextField(null=True)),
    ]
