"""Finds the references in the stored bodies. An added item has kept nothing that names its source."""

import re
from typing import Any

from django.db import migrations

OUTPUT_ID = re.compile(r"(?:msg|rs|fc)_([0-9a-f]{24})_[0-9]+")


def find_references(apps: Any, schema_editor: Any) -> None:
    requests, bodies, references = (
        apps.get_model("requests_app", name)._default_manager for name in ("Request", "Body", "Reference")
    )
    naming = bodies.filter(request__endpoint="responses", input__contains='"id"').exclude(request__status="rejected")
    for pk, at in list(naming.values_list("pk", "request__created_at")):
        sent = bodies.values_list("input", flat=True).get(pk=pk).get("input")
        ids = (item.get("id") for item in (sent if isinstance(sent, list) else ()) if is_reference(item))
        names = {f"resp_{found[1]}" for each in ids if (found := OUTPUT_ID.fullmatch(str(each)))}
        sources = requests.filter(public_id__in=names).values_list("pk", flat=True)
        references.bulk_create(references.model(source_id=each, request_id=pk, created_at=at) for each in sources)


def is_reference(item: Any) -> bool:
    return isinstance(item, dict) and (
        item.get("type") == "item_reference" or (item.get("type") is None and "role" not in item)
    )


class Migration(migrations.Migration):
    dependencies = [("requests_app", "0022_item_references")]
    operations = [migrations.RunPython(find_references)]
