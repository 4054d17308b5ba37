"""Removes what errors and events quote from the requests whose texts have already been blanked."""

from typing import Any

from django.db import migrations

from requests_app.core.redaction import redacted_error, without_quotes


def blank_quotes(apps: Any, schema_editor: Any) -> None:
    requests, events = (apps.get_model("requests_app", name).objects for name in ("Request", "Event"))
    for pk, error in requests.filter(status="failed", blanked_at__isnull=False).values_list("pk", "error"):
        requests.filter(pk=pk).update(error=redacted_error("failed", error))
    for pk, cause in events.filter(cause__isnull=False, request__blanked_at__isnull=False).values_list("pk", "cause"):
        events.filter(pk=pk).update(cause=without_quotes(cause))


class Migration(migrations.Migration):
    dependencies = [("requests_app", "0004_engine_cards_and_pins")]

    operations = [migrations.RunPython(blank_quotes, migrations.RunPython.noop)]
