"""Running totals. They are quick to read, and they remain when the requests behind them are deleted."""

from django.conf import settings
from django.db import models

from requests_app.models.fields import AnyTextField
from requests_app.models.processes import Process


class Tally(models.Model):
    """The usage of one day's settled requests that have the same user, key, team, end user, model and status.

    Each request is counted twice: in a row with `by_end_user` set, and in one of the far fewer rows that leave out the
    end user. A missing value is stored as "", because a unique constraint never takes two nulls as equal.
    """

    by_end_user = models.BooleanField()
    day = models.DateField()
    user = models.ForeignKey(settings.AUTH_USER_MODEL, models.PROTECT, related_name="+", db_index=False)
    key = models.CharField(max_length=32)  # the key's public id
    team = models.CharField(max_length=64, db_default="")  # the team's name
    end_user = AnyTextField()
    model = AnyTextField()
    status = models.CharField(max_length=16)

    requests = models.PositiveBigIntegerField()
    prompt_tokens = models.PositiveBigIntegerField()
    completion_tokens = models.PositiveBigIntegerField()
    # The cost is the sum of these two, as `core/money.py` describes.
    cost_micros = models.PositiveBigIntegerField(db_default=0)
    cost_picos = models.PositiveBigIntegerField(db_default=0)

    class Meta:
        verbose_name_plural = "usage"
        default_permissions = ()
        constraints = [
            models.UniqueConstraint(
                fields=["by_end_user", "day", "key", "user", "end_user", "model", "status", "team"],
                name="tally_is_unique",
            )
        ]
        indexes = [
            # The index includes the sums, so that a report by end user neither sorts nor reads the table.
            models.Index(
                fields=[
                    "by_end_user",
                    "end_user",
                    "day",
                    "requests",
                    "prompt_tokens",
                    "completion_tokens",
                    "cost_micros",
                    "cost_picos",
                ],
                name="tally_end_user",
            ),
            *(
                models.Index(fields=[name, "by_end_user", "day", "cost_micros", "cost_picos"], name=f"tally_{name}")
                for name in ("key", "team")
            ),
        ]


class RecentTokens(models.Model):
    """The tokens of one key or team in one second, for its `tokens_per_minute`. A row is kept for a few minutes."""

    kind = models.CharField(max_length=8)  # "key" or "team"
    owner = models.BigIntegerField()  # its primary key
    second = models.BigIntegerField()  # since 1970
    of_lines = models.BooleanField()  # whether they are those of batches
    tokens = models.BigIntegerField()  # It is negative if an upstream has counted fewer than were estimated.

    class Meta:
        default_permissions = ()
        constraints = [
            models.UniqueConstraint(fields=["kind", "owner", "second", "of_lines"], name="recent_tokens_are_unique")
        ]


class PrunedDay(models.Model):
    """A day from which requests have been deleted. Usage can be reported for all of it, but not for a part."""

    day = models.DateField(primary_key=True)

    class Meta:
        default_permissions = ()


class Count(models.Model):
    """One of /metrics' counters or histogram buckets, over all settled requests."""

    name = models.CharField(max_length=32)
    model = AnyTextField()
    part = models.CharField(max_length=64)  # the counter's labels besides the model, or the histogram's bucket
    value = models.FloatField()

    class Meta:
        default_permissions = ()
        constraints = [models.UniqueConstraint(fields=["name", "model", "part"], name="count_is_unique")]


class Reading(models.Model):
    """What one engine measured in one minute, for the dashboard's charts."""

    minute = models.PositiveIntegerField()  # since 1970
    engine = models.ForeignKey(Process, models.CASCADE, related_name="+", db_index=False)
    tokens = models.PositiveBigIntegerField(default=0)
    first_tokens = models.PositiveIntegerField(default=0)
    first_token_seconds = models.FloatField(default=0)  # the sum of their times to first token
    most_queued = models.PositiveIntegerField(default=0)  # the longest queue seen, over all models
    most_kv_share = models.FloatField(default=0)

    class Meta:
        default_permissions = ()
        constraints = [models.UniqueConstraint(fields=["minute", "engine"], name="reading_is_unique")]
