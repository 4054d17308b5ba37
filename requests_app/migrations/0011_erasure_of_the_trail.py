"""Lets an erasure, and nothing else, change the names and notes in the audit trail. No entry can ever be deleted."""

from typing import Any

from django.db import migrations

TABLE, REFUSAL = "requests_app_auditentry", "The audit trail is append-only."
FIXED = ("id", "public_id", "created_at", "action", "user_id", "key_id", "via")
ERASING = "EXISTS (SELECT 1 FROM requests_app_erasureunderway)"


def set_guard(schema_editor: Any, allows_erasure: bool) -> None:
    is_sqlite = schema_editor.connection.vendor == "sqlite"
    unchanged = (f"NEW.{name} {'IS' if is_sqlite else 'IS NOT DISTINCT FROM'} OLD.{name}" for name in FIXED)
    allowed = " AND ".join([ERASING, *unchanged]) if allows_erasure else "FALSE"
    if is_sqlite:
        schema_editor.execute("DROP TRIGGER audit_refuses_update")
        schema_editor.execute(
            f"CREATE TRIGGER audit_refuses_update BEFORE update ON {TABLE} WHEN NOT ({allowed})"
            f" BEGIN SELECT RAISE(ABORT, '{REFUSAL}'); END"
        )
    else:
        schema_editor.execute(
            "CREATE OR REPLACE FUNCTION audit_refuses() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN"
            f" IF TG_OP = 'UPDATE' THEN IF {allowed} THEN RETURN NEW; END IF; END IF;"
            f" RAISE integrity_constraint_violation USING MESSAGE = '{REFUSAL}'; END $$"
        )


class Migration(migrations.Migration):
    dependencies = [("requests_app", "0010_batches_teams_and_prices")]
    operations = [
        migrations.RunPython(
            lambda apps, editor: set_guard(editor, True), lambda apps, editor: set_guard(editor, False)
        )
    ]
