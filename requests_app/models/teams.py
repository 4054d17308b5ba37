"""Teams, prices, and the limits that both a team and a key can have."""

from decimal import Decimal

from django.conf import settings
from django.db import models

from requests_app.models.fields import AnyTextField, JsonTextField, MoneyField

QUOTAS = ("max_live_requests", "requests_per_minute", "tokens_per_minute", "tokens_per_day", "min_priority")
LIMITS = (*QUOTAS, "models", "budget_per_month", "keep_texts_seconds")


class Limited(models.Model):
    """A limit that is null is no limit. A team's limits apply to all of its keys together."""

    max_live_requests = models.PositiveIntegerField(null=True, blank=True, help_text="Queued and running together.")
    requests_per_minute = models.PositiveIntegerField(null=True, blank=True, help_text="In any 60 seconds.")
    tokens_per_minute = models.PositiveBigIntegerField(null=True, blank=True, help_text="In and out, in any 60 s.")
    tokens_per_day = models.PositiveBigIntegerField(null=True, blank=True, help_text="In and out, in a UTC day.")
    min_priority = models.IntegerField(null=True, blank=True, help_text="The lowest, so most urgent, it may ask for.")
    budget_per_month = MoneyField(null=True, blank=True, help_text="In the currency of the prices, in a UTC month.")
    keep_texts_seconds = models.PositiveIntegerField(
        null=True, blank=True, help_text="How long prompts and outputs are kept after a request ends."
    )
    models = JsonTextField(null=True, blank=True, help_text="The models that it may call.")  # a list of names

    class Meta:
        abstract = True


class Team(Limited):
    """Its name is its id, and never changes."""

    name = models.SlugField(max_length=64, unique=True)
    created_at = models.DateTimeField(auto_now_add=True)

    class Meta:
        default_permissions = ("view", "change")

    def __str__(self) -> str:
        return self.name


class Membership(models.Model):
    team = models.ForeignKey(Team, models.CASCADE, related_name="memberships", db_index=False)
    user = models.ForeignKey(settings.AUTH_USER_MODEL, models.CASCADE, related_name="memberships")
    is_admin = models.BooleanField(default=False)

    class Meta:
        default_permissions = ()
        constraints = [models.UniqueConstraint(fields=["team", "user"], name="membership_is_unique")]


class Price(models.Model):
    """What a million tokens of a model cost. A request copies the price when it is admitted."""

    model = AnyTextField(unique=True)
    input = MoneyField()
    output = MoneyField()
    cached_input = MoneyField(null=True)  # null follows `input`

    class Meta:
        default_permissions = ("change",)

    def __str__(self) -> str:
        return self.model

    @property
    def for_cached_input(self) -> Decimal:
        return self.input if self.cached_input is None else self.cached_input
