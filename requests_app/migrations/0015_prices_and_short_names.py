"""Gives stored prices and lists of models the meaning that they would have if they were set today."""

from collections import defaultdict
from typing import Any

from django.db import migrations
from django.db.models import F


def follow_input(apps: Any, schema_editor: Any) -> None:
    apps.get_model("requests_app", "Price").objects.filter(cached_input=F("input")).update(cached_input=None)


def expand_short_names(apps: Any, schema_editor: Any) -> None:
    prices, revisions, processes, *limited = (
        apps.get_model("requests_app", name).objects for name in ("Price", "ModelRevision", "Process", "ApiKey", "Team")
    )
    models, meanings = set(revisions.values_list("name", flat=True)), defaultdict(list)
    aliases = {alias for names in processes.values_list("aliases", flat=True).distinct() for alias in names or ()}
    for model in models:
        meanings[model.rstrip("/").rpartition("/")[2]].append(model)
    full = {short: found[0] for short, found in meanings.items() if len(found) == 1 and short not in models | aliases}
    for short, model in full.items():
        if not prices.filter(model=model).exists():
            prices.filter(model=short).update(model=model)
    for rows in limited:
        for pk, names in rows.filter(models__isnull=False).values_list("pk", "models"):
            rows.filter(pk=pk).update(models=[full.get(name, name) for name in names])


class Migration(migrations.Migration):
    dependencies = [("requests_app", "0014_parked_lines_and_prices")]

    operations = [migrations.RunPython(follow_input), migrations.RunPython(expand_short_names)]
