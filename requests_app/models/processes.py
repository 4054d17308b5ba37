import hashlib
from collections.abc import Sequence
from datetime import timedelta
from typing import Self

from django.conf import settings
from django.db import models
from django.db.models.expressions import RawSQL
from django.db.models.functions import Now

from requests_app.models.fields import AnyTextField, JsonTextField

EXPIRY = timedelta(seconds=settings.REINS_EXPIRY_SECONDS)  # A process with no heartbeat for this long is lost.
RESTART_TIME = timedelta(seconds=60)  # Calls wait this long for a model's engine to come back.
LIVING = models.Q(stopped_at=None, beat_at__gt=Now() - EXPIRY)
# For an upstream that takes texts, `weights` is this prefix and the upstream's name for the model.
UPSTREAM = "upstream "
# A script that uses `LLM` has a model of its own, which is called "NAME (script 1)". Queues, pauses and versions of the
# weights all go by the model's name, so a server with the same model shares none of them with the script.
SCRIPT_MARK = " (script "


def describe_weights(fingerprint: str, commit: str | None, quantization: str | None) -> str:
    """The `weights` of an engine, and of the requests that it admits."""
    return ", ".join(filter(None, [f"commit {commit}" if commit else f"fingerprint {fingerprint}", quantization]))


def system_fingerprint(weights: str | None) -> str | None:
    return weights and f"fp_{hashlib.sha256(weights.encode()).hexdigest()[:12]}"


class ModelRevision(models.Model):
    """One set of weights under one name, with its tokenizer. Each of its engines has a card."""

    name = AnyTextField()
    fingerprint = models.CharField(max_length=64)
    tokenizer = models.BinaryField()  # tokenizer.json, compressed with zlib
    created_at = models.DateTimeField(auto_now_add=True)
    published_at = models.DateTimeField()

    class Meta:
        default_permissions = ()
        constraints = [models.UniqueConstraint(fields=["name", "fingerprint"], name="revision_is_unique")]

    def __str__(self) -> str:
        return f"{self.name} ({self.fingerprint[:12]})"


class Pin(models.Model):
    """The commit that a branch or tag of a model on the hub stands for here, until `reins pull` moves it."""

    model = AnyTextField()
    revision = AnyTextField()
    commit = models.CharField(max_length=64)

    class Meta:
        default_permissions = ()
        constraints = [models.UniqueConstraint(fields=["model", "revision"], name="pin_is_unique")]


class ProcessQuerySet(models.QuerySet["Process"]):
    def engines(self) -> Self:
        return self.filter(kind=Process.Kind.ENGINE)

    def shared(self) -> Self:
        """Leaves out the engines that only one script may call."""
        return self.exclude(model__contains=SCRIPT_MARK)

    def living(self) -> Self:
        return self.filter(LIVING)

    def lost(self) -> Self:
        return self.filter(stopped_at=None, beat_at__lte=Now() - EXPIRY)

    def with_pause(self) -> Self:
        """Also loads each process's pause, which `shown_state` reads."""
        return self.select_related("pause")

    def serving(self) -> Self:
        """The engines that would take a request now, if need be by loading their model first."""
        return self.engines().living().filter(state__in=[Process.State.READY, Process.State.UNLOADED], pause=None)

    def expected(self) -> Self:
        """The processes that are alive, or that went away so recently that they may be restarting."""
        ended = Process.State.REPLACED, Process.State.REMOVED
        return self.filter(beat_at__gt=Now() - RESTART_TIME).exclude(state__in=ended)

    def recent(self) -> Self:
        """The expected processes, less the engines whose upstream has not answered for as long."""
        return self.expected().exclude(unable_since__lte=Now() - RESTART_TIME)

    def is_removed(self, model: str) -> bool:
        """Whether a reload has removed the model, and no engine has had it since."""
        own = self.engines().filter(model=model)
        last = own.order_by("-beat_at").values_list("state", flat=True).first()
        return last == Process.State.REMOVED and not own.expected().exists()


class Process(models.Model):
    """One run of a web or engine process. Its times come from the database's clock, which all machines share."""

    class Kind(models.TextChoices):
        WEB = "web"
        ENGINE = "engine"

    class State(models.TextChoices):
        LOADING = "loading"
        READY = "ready"
        STOPPING = "stopping"
        UNLOADED = "unloaded"  # it loads its model when a request is queued
        FAILED = "failed"  # it could not load its model, and will try again
        # A reload has ended the engine for good, so nothing waits for it to restart.
        REPLACED = "replaced"
        REMOVED = "removed"  # together with its model

    class Halt(models.TextChoices):
        PAUSED = "paused"
        SLEEPING = "sleeping"

    public_id = models.CharField("id", max_length=32, unique=True)
    kind = models.CharField(max_length=16, choices=Kind)
    state = models.CharField(max_length=16, choices=State)
    host = AnyTextField()
    pid = models.PositiveIntegerField()
    started_at = models.DateTimeField(db_default=Now())
    beat_at = models.DateTimeField("last heartbeat", db_default=Now(), db_index=True)
    stopped_at = models.DateTimeField(null=True)
    unable_since = models.DateTimeField(null=True)  # set while the engine's upstream does not answer

    model = AnyTextField(default="")
    revision = models.ForeignKey(ModelRevision, models.PROTECT, null=True, related_name="engines")
    # Other names for its model. It is null unless the engine has a config file, aliases or fallbacks.
    aliases = JsonTextField(null=True)
    fallbacks = JsonTextField(null=True)  # the names of the models to try when its own cannot answer
    error = AnyTextField(null=True)  # why it has failed, or what is wrong with its upstream
    loss = AnyTextField(null=True)  # as in "was killed by SIGKILL", if it did not stop in good order
    weights = AnyTextField(null=True)
    card = models.TextField(null=True)  # a ModelCard as JSON. Only the catalog parses it, so a bad one harms no query
    context = models.PositiveBigIntegerField(null=True)  # this and `features` are the card's Limits
    features = models.PositiveBigIntegerField(null=True)
    upstream_rank = models.PositiveIntegerField(default=0)  # it stands by while an engine with a lower one is well
    device = AnyTextField(default="")
    details = AnyTextField(default="")
    sequences = models.PositiveIntegerField(default=0)
    kv_tokens_used = models.PositiveBigIntegerField("KV tokens used", default=0)
    kv_tokens_total = models.PositiveBigIntegerField("KV tokens total", default=0)
    tokens_per_second = models.FloatField(default=0)
    token_gaps = JsonTextField(null=True)  # a histogram of the times between tokens, since the process started
    loras = JsonTextField(null=True)  # the names that its `--lora` flags give
    control_serial = models.PositiveBigIntegerField(default=0)  # of the last ModelControl that it has reached
    halt = models.CharField(max_length=16, choices=Halt, null=True)
    # For each load that it has tried: why it failed, or else an empty text. Null unless it runs its model itself.
    outcomes = JsonTextField(null=True)

    objects = ProcessQuerySet.as_manager()
    held_adapters: Sequence[int] = ()  # Only the engine's own process knows these.

    class Meta:
        default_permissions = ()
        indexes = [models.Index(fields=["kind"], condition=models.Q(stopped_at=None), name="process_unstopped")]

    def __str__(self) -> str:
        return self.public_id

    @property
    def can_serve(self) -> models.Q:
        """A filter for the requests that this engine may claim."""
        # Raw SQL, because the ORM would add a millisecond to every claim.
        fits = "context_needed <= %s AND (features_needed & %s) = 0 AND declined_at IS NULL"
        limits = [self.context, ~(self.features or 0)]
        has_adapter = models.Q(adapter=None) | models.Q(adapter__in=self.held_adapters)
        return models.Q(RawSQL(fits, limits, models.BooleanField()), has_adapter, revision=self.revision_id)

    @property
    def shown_state(self) -> str:
        if self.state not in (self.State.READY, self.State.UNLOADED):
            return self.state
        return self.halt or ("paused" if hasattr(self, "pause") else self.state)


class Engine(Process):
    """Gives engines their own admin page and permission."""

    class Meta:
        proxy = True
        default_permissions = ("view",)
