from django.db import migrations, models

TRANSPORTS = [("http", "HTTP"), ("sse", "SSE"), ("websocket", "Websocket"), ("library", "the Python library")]


class Migration(migrations.Migration):
    dependencies = [
        ("requests_app", "0027_omitted_fields"),
    ]

    operations = [
        migrations.AlterField(
            model_name="request", name="transport", field=models.CharField(choices=TRANSPORTS, max_length=16)
        ),
    ]
