"""Deletes the events that a request's own row tells, and writes less to its indexes."""

import django.db.models.deletion
from django.db import migrations, models

# What stays are the attempts of a request that has gone back to the queue, and each return.
DELETE_DERIVED = """
    DELETE FROM requests_app_event WHERE kind NOT IN ('queued', 'running')
    OR request_id IN (SELECT id FROM requests_app_request WHERE attempts = 1 AND engine_id IS NOT NULL)
    OR (kind = 'queued' AND NOT EXISTS (
        SELECT 1 FROM requests_app_event AS earlier
        WHERE earlier.request_id = requests_app_event.request_id AND earlier.id < requests_app_event.id
        AND earlier.kind = 'running'
    ))
"""


class Migration(migrations.Migration):
    dependencies = [("requests_app", "0023_references_in_stored_bodies")]
    operations = [
        migrations.RemoveIndex("request", "request_deadline"),
        migrations.RemoveIndex("request", "request_unsettled"),
        migrations.AddIndex(
            "request",
            models.Index(
                condition=models.Q(("deadline__isnull", False), ("finished_at", None)),
                fields=["deadline"],
                name="request_deadline",
            ),
        ),
        migrations.AlterField(
            "event",
            "request",
            models.ForeignKey(on_delete=django.db.models.deletion.CASCADE, related_name="+", to="requests_app.request"),
        ),
        migrations.RunSQL(DELETE_DERIVED),
    ]
