"""The whole of the tests' own database, to see what an action has changed."""

from django.apps import apps


def dump():
    """Every row, by its model's name and its primary key."""
    return {
        (model.__name__, row[model._meta.pk.attname]): {
            name: bytes(value) if isinstance(value, memoryview) else value for name, value in row.items()
        }
        for model in apps.get_models()
        if model._meta.app_label != "contenttypes" and model.__name__ != "Permission" and not model._meta.proxy
        for row in model._default_manager.values()
    }


def changed_since(before, after=None):
    """The rows of `before` that have been changed or deleted."""
    after = after or dump()
    return {key: row for key, row in before.items() if after.get(key) != row}


def holding(*words, rows=None):
    """The names of the models that have any of these words."""
    return {model for (model, _), row in (rows or dump()).items() if any(word in str(row) for word in words)}
