"""Requests, with their inputs, outputs and events. Only `requests_app.lifecycle` changes a request's state."""

from collections.abc import Collection
from datetime import date
from functools import cached_property
from typing import Self

from django.conf import settings
from django.db import models
from django.db.models import Exists, Index, OuterRef, Q
from django.db.models.expressions import RawSQL

from inference.interface.fairness import SPARE
from requests_app.models.batches import Batch
from requests_app.models.controls import Adapter
from requests_app.models.conversations import Passage
from requests_app.models.fields import AnyTextField, JsonTextField
from requests_app.models.keys import ApiKey
from requests_app.models.processes import ModelRevision, Process
from requests_app.models.teams import Team

LIVE = ("queued", "running")
IS_QUEUED = "finished_at IS NULL AND engine_id IS NULL AND parked_at IS NULL"  # `RequestQuerySet.queued`, as SQL

# It has no output, and no upstream can have billed for it.
MAY_FALL_BACK = Q(fallbacks__isnull=False, pieces=0) & (Q(started_at=None) | Q(counts_estimated=False))


class RequestQuerySet(models.QuerySet["Request"]):
    def live(self) -> Self:
        # A constraint makes this equal to a filter on the status. That filter would have parameters, and SQLite would
        # then not use the partial indexes of live requests.
        return self.filter(finished_at=None)

    def with_pks(self, pks: Collection[int]) -> Self:
        """Given the list itself, the ORM would take longer over thousands of values than the database does."""
        return self.filter(pk__in=RawSQL(",".join(f"{pk:d}" for pk in pks), ())) if pks else self.none()

    def starting_from(self, few: Self) -> Self:
        """The intersection with `few`, written so that the database scans `few`. Add no filter to the result.

        With a plain filter, SQLite may scan one user's million requests to find the ten that are live. ANALYZE does
        not prevent that: its statistics are averages, and hide that one user or status has most of the rows.
        """
        if self.query.is_empty():
            return self
        return few.filter(Exists(self.filter(pk=OuterRef("pk")))) if self.query.has_filters() else few

    def among_live(self) -> Self:
        return self.starting_from(type(self)(Request).live())

    def unsettled(self) -> Self:
        return self.starting_from(type(self)(Request).filter(settled=False))

    def to_settle(self) -> Self:
        return self.filter(settled=False, finished_at__isnull=False)

    def queued(self) -> Self:
        return self.live().filter(engine=None, parked_at=None)

    def parked(self) -> Self:
        return self.live().filter(parked_at__isnull=False)

    def running_on(self, engine: Process) -> Self:
        return self.live().filter(engine=engine)

    def held_by(self, web: Process) -> Self:
        return self.live().filter(web=web)

    def of_base(self, model: str) -> Self:
        """Those that the model's engines run: its own, and its adapters'."""
        return self.filter(revision__name=model)

    def with_adapters(self) -> Self:
        return self.live().filter(adapter__isnull=False)

    def foreground(self) -> Self:
        return self.filter(background=False)


class Request(models.Model):
    """A request's state. Every change of state locks this row, so the big texts are kept apart, in Body and Chunk."""

    class Status(models.TextChoices):
        QUEUED = "queued"
        RUNNING = "running"
        COMPLETED = "completed"
        ABORTED = "aborted"
        FAILED = "failed"
        REJECTED = "rejected"

    class Endpoint(models.TextChoices):
        CHAT = "chat"
        COMPLETIONS = "completions"
        RESPONSES = "responses"
        MESSAGES = "messages"
        EMBEDDINGS = "embeddings"
        RERANK = "rerank"
        TOKENS = "tokens"
        OLLAMA_CHAT = "ollama_chat", "Ollama chat"
        OLLAMA_GENERATE = "ollama_generate", "Ollama generate"
        OLLAMA_EMBED = "ollama_embed", "Ollama embed"

    VECTOR_ENDPOINTS = Endpoint.EMBEDDINGS, Endpoint.RERANK, Endpoint.OLLAMA_EMBED  # Their outputs are not tokens.

    class Transport(models.TextChoices):
        HTTP = "http", "HTTP"
        SSE = "sse", "SSE"
        NDJSON = "ndjson", "NDJSON"
        WEBSOCKET = "websocket"
        LIBRARY = "library", "the Python library"

    class Reason(models.TextChoices):
        REQUESTED = "requested"
        DISCONNECT = "disconnect"
        TIMEOUT = "timeout"
        SHUTDOWN = "shutdown"
        BUDGET = "budget"

    class Via(models.TextChoices):
        API = "api", "API"
        WEBSOCKET = "websocket"
        ADMIN = "admin"
        CLI = "cli", "Shell"
        SYSTEM = "system"

    public_id = AnyTextField("id", unique=True)
    label = AnyTextField(null=True)
    session = AnyTextField(null=True)  # what its client calls the conversation or the agent's run that it is part of
    user = models.ForeignKey(settings.AUTH_USER_MODEL, models.PROTECT, related_name="requests", db_index=False)
    key = models.ForeignKey(ApiKey, models.PROTECT, null=True, related_name="requests", db_index=False)
    team = models.ForeignKey(
        Team, models.PROTECT, null=True, related_name="+", db_index=False
    )  # its key's, at admission
    end_user = AnyTextField(null=True)
    by_token = models.BooleanField(default=False)  # whether it was sent with a browser token
    by_front_end = models.BooleanField(null=True)  # whether REINS_END_USER_HEADER named its end user
    call = models.UUIDField(null=True)  # shared by the requests that one call sent as a list
    batch = models.ForeignKey(Batch, models.PROTECT, null=True, related_name="+", db_index=False)
    custom_id = AnyTextField(null=True)  # of its line in that batch
    conversation = models.CharField(max_length=64, null=True)  # the id of the conversation that it is a turn of
    # The id of the response that it was given before its input, or of a script's request whose output it goes on with.
    continues = models.CharField(max_length=64, null=True)
    traceparent = models.CharField(max_length=55, null=True)  # the caller's W3C trace context, if tracing is on
    model = AnyTextField(null=True)
    revision = models.ForeignKey(ModelRevision, models.PROTECT, null=True, related_name="+", db_index=False)
    adapter = models.ForeignKey(Adapter, models.DO_NOTHING, null=True, related_name="+", db_index=False)
    weights = AnyTextField(null=True)  # as the engine that answers names them
    fallbacks = JsonTextField(null=True)  # the models that are left to try, and last the one that it asked for
    declined_at = models.DateTimeField(null=True)  # set while it waits to be moved to one. No engine claims it then
    moved_after = models.PositiveIntegerField(default=0)  # how many of its attempts were with earlier models
    # What an engine must offer to claim it: see `Limits` in inference/interface/card.py.
    context_needed = models.PositiveBigIntegerField(null=True)
    features_needed = models.PositiveBigIntegerField(null=True)
    endpoint = models.CharField(max_length=16, choices=Endpoint)
    transport = models.CharField(max_length=16, choices=Transport)
    background = models.BooleanField(default=False)
    priority = models.IntegerField(default=0)
    turn = models.PositiveBigIntegerField(default=0)  # its round in the fair queue, which orders one priority

    status = models.CharField(max_length=16, choices=Status)
    attempts = models.PositiveIntegerField(default=0)
    losses = models.PositiveIntegerField(default=0)  # engines that failed while running it, since its last progress
    # The lease: the web process that has the client's connection, and a token for the call whose disconnect aborts it.
    web = models.ForeignKey(Process, models.PROTECT, null=True, related_name="+", db_index=False)
    hold = models.CharField(max_length=32, null=True)
    engine = models.ForeignKey(Process, models.PROTECT, null=True, related_name="+", db_index=False)
    settled = models.BooleanField(default=False)  # whether its chunks are merged and it is counted in the totals

    choice_count = models.PositiveIntegerField(default=0)
    prompt_tokens = models.PositiveBigIntegerField(default=0)
    cached_tokens = models.PositiveBigIntegerField(default=0)
    # In place of those, from an upstream whose cache all callers share. The count would tell one what another has sent.
    hidden_cached_tokens = models.PositiveBigIntegerField(default=0)
    completion_tokens = models.PositiveBigIntegerField(default=0)
    reasoning_tokens = models.PositiveBigIntegerField(null=True)  # of those. Null until an engine has counted any
    # Draft tokens that proved right, and wrong. Null until an engine has counted any
    accepted_prediction_tokens = models.PositiveBigIntegerField(null=True)
    rejected_prediction_tokens = models.PositiveBigIntegerField(null=True)
    pieces = models.PositiveBigIntegerField(default=0)  # the stored pieces of all its choices together
    output_limit = models.PositiveBigIntegerField(null=True)  # its `max_tokens`, for all its choices together
    counts_estimated = models.BooleanField(default=False)

    # In picos, which `core/money.py` describes. All are null if the model had no price when the request was admitted.
    input_price = models.PositiveBigIntegerField(null=True)  # of one token
    cached_price = models.PositiveBigIntegerField(null=True)
    output_price = models.PositiveBigIntegerField(null=True)
    cost = models.PositiveBigIntegerField(null=True)

    created_at = models.DateTimeField()
    deadline = models.DateTimeField(null=True)
    started_at = models.DateTimeField(null=True)
    first_token_at = models.DateTimeField(null=True)
    finished_at = models.DateTimeField(null=True)
    blank_after = models.PositiveIntegerField(null=True)  # seconds from its end, if it was sent with `store: false`
    blanked_at = models.DateTimeField(null=True)  # when its texts and token ids were removed
    # A line that its budget cannot cover is parked. Its status stays `queued`, but it is in no engine's queue.
    parked_at = models.DateTimeField(null=True)
    carried_at = models.DateTimeField(null=True)  # when such a line was taken up on a later day, which then pays for it

    abort_reason = models.CharField(max_length=16, choices=Reason, null=True)
    abort_via = models.CharField(max_length=16, choices=Via, null=True)
    aborted_by = AnyTextField(null=True)  # the system account that ran a command, if there is no aborter
    aborter = models.ForeignKey(settings.AUTH_USER_MODEL, models.PROTECT, null=True, related_name="+", db_index=False)
    abort_note = AnyTextField(default="")
    audit_id = models.CharField(max_length=40, null=True)  # the audit entry, if an operator aborted it
    error = JsonTextField(null=True)
    omitted_tools = JsonTextField(null=True)  # the types of the hosted tools that it offered, and the model never saw
    omitted_fields = JsonTextField(null=True)  # the names of those that were left out, since its upstream refuses them

    objects = RequestQuerySet.as_manager()

    class Meta:
        default_permissions = ()
        permissions = [
            ("view_request", "Can view everyone's requests, usage and metrics"),
            ("view_text", "Can read everyone's prompts and outputs"),
            ("abort_request", "Can abort any request"),
            ("erase", "Can erase a person's texts and name"),
        ]
        constraints = [
            models.CheckConstraint(
                name="request_ends_with_its_status",
                condition=Q(status__in=LIVE, finished_at=None)
                | Q(status__in=("completed", "aborted", "failed", "rejected"), finished_at__isnull=False),
            ),
            models.CheckConstraint(
                name="request_runs_on_an_engine",
                condition=Q(status="queued", engine=None)
                | Q(status="running", engine__isnull=False, started_at__isnull=False)
                | ~Q(status__in=LIVE),
            ),
            models.CheckConstraint(
                name="request_abort_has_a_cause",
                condition=Q(status="aborted", abort_reason__isnull=False, abort_via__isnull=False)
                | (~Q(status="aborted") & Q(abort_reason=None, abort_via=None)),
            ),
            models.CheckConstraint(
                name="request_failure_has_an_error",
                condition=~Q(status__in=("failed", "rejected")) | Q(error__isnull=False),
            ),
            models.CheckConstraint(
                name="request_admitted_has_work",
                condition=Q(status="rejected") | Q(revision__isnull=False, choice_count__gt=0),
            ),
        ]
        indexes = [
            Index(
                fields=["revision", "-losses", "priority", "turn", "id"],
                condition=Q(finished_at=None, engine=None, parked_at=None),
                name="request_queued",
            ),
            Index(
                fields=["user", "revision", "priority", "turn"],
                condition=Q(finished_at=None, engine=None, parked_at=None),
                name="request_queued_by_user",
            ),
            Index(fields=["engine"], condition=Q(finished_at=None, engine__isnull=False), name="request_running"),
            Index(fields=["web", "hold"], condition=Q(finished_at=None, web__isnull=False), name="request_held"),
            Index(fields=["deadline"], condition=Q(finished_at=None, deadline__isnull=False), name="request_deadline"),
            Index(fields=["key"], condition=Q(finished_at=None), name="request_live"),
            Index(fields=["finished_at"], condition=Q(settled=False), name="request_to_settle"),
            Index(fields=["finished_at"], condition=Q(blanked_at=None, settled=True), name="request_to_blank"),
            Index(
                fields=["finished_at"], condition=Q(blanked_at=None, blank_after__isnull=False), name="request_unstored"
            ),
            # Budgets add up the started requests that are not settled, and a key or a team may have its own retention.
            *(
                index
                for name in ("key", "team")
                for given in [Q(**{f"{name}__isnull": False})]
                for index in (
                    Index(
                        fields=[name, "created_at"],
                        condition=given & Q(settled=False, started_at__isnull=False),
                        name=f"request_{name}_spending",
                    ),
                    Index(
                        fields=[name, "finished_at"],
                        condition=given & Q(blanked_at=None, settled=True),
                        name=f"request_{name}_to_blank",
                    ),
                )
            ),
            Index(fields=["team"], condition=Q(finished_at=None, team__isnull=False), name="request_team_live"),
            Index(
                fields=["declined_at"],
                condition=Q(finished_at=None, engine=None, fallbacks__isnull=False),
                name="request_fallbacks",
            ),
            Index(fields=["adapter"], condition=Q(finished_at=None, adapter__isnull=False), name="request_adapter"),
            Index(fields=["carried_at"], condition=Q(carried_at__isnull=False), name="request_carried"),
            Index(fields=["continues"], condition=Q(continues__isnull=False), name="request_continues"),
            Index(fields=["aborter"], condition=Q(aborter__isnull=False), name="request_aborter"),
            # Lists are sorted newest first, so the index for each filter ends with that order.
            Index(fields=["created_at", "id"], name="request_created"),
            *(
                Index(fields=[name, "created_at", "id"], name=f"request_{name}")
                for name in ("user", "key", "model", "status")
            ),
            *(
                Index(
                    fields=[name, "created_at", "id"], condition=Q(**{f"{name}__isnull": False}), name=f"request_{name}"
                )
                for name in ("label", "session", "end_user", "abort_reason", "team", "batch", "conversation")
            ),
        ]

    def __str__(self) -> str:
        return self.public_id

    @property
    def has_vectors(self) -> bool:
        return self.endpoint in self.VECTOR_ENDPOINTS

    @property
    def all_cached_tokens(self) -> int:
        """Only for those who may see everyone's requests."""
        return self.cached_tokens + self.hidden_cached_tokens

    @property
    def rank_in_engine(self) -> tuple[int, int]:
        """The priority and the owner by which an engine shares. A user's batches count as another owner."""
        return (SPARE, -self.user_id) if self.batch_id else (self.priority, self.user_id)

    @property
    def counted_on(self) -> date:
        """The day whose usage, quota and budget it counts in."""
        return (self.carried_at or self.created_at).date()

    @cached_property
    def key_name(self) -> str:
        """Its key, as a tally names it."""
        return self.key.public_id if self.key else ""

    @cached_property
    def team_name(self) -> str:
        return self.team.name if self.team else ""

    @property
    def aborter_name(self) -> str | None:
        return self.aborter.get_username() if self.aborter else self.aborted_by

    @property
    def is_live(self) -> bool:
        return self.finished_at is None


class Body(models.Model):
    """The body that the caller sent, and the sampling parameters and prompts that admission made from it."""

    request = models.OneToOneField(Request, models.CASCADE, primary_key=True, related_name="body")
    input = JsonTextField(null=True)
    params = JsonTextField(null=True)  # a SamplingParams
    # Token ids, a list for each prompt, or the body for a chat upstream. A body with a passage loses them on settling.
    prompts = JsonTextField(null=True)
    # A response's messages, for a later one to continue, are those of its passage and then those of `conversation`.
    passage = models.ForeignKey(Passage, models.DO_NOTHING, null=True, related_name="+", db_index=False)
    conversation = JsonTextField(null=True)

    class Meta:
        default_permissions = ()
        indexes = [Index(fields=["passage"], condition=Q(passage__isnull=False), name="body_passage")]


class Choice(models.Model):
    """One output. Its index is the prompt's index times `n`, plus its position among that prompt's choices."""

    request = models.ForeignKey(Request, models.CASCADE, related_name="choices", db_index=False)
    index = models.PositiveIntegerField()
    completion_tokens = models.PositiveIntegerField(default=0)
    pieces = models.PositiveIntegerField(default=0)  # units of stored output, usually tokens; offsets count these
    finish_reason = models.CharField(max_length=16, null=True)
    # Text that is held back because it may be the start of a stop string. It joins the output once the request ends.
    held = AnyTextField(default="")
    held_part = models.CharField(max_length=16, default="content")

    class Meta:
        default_permissions = ()
        constraints = [models.UniqueConstraint(fields=["request", "index"], name="choice_is_unique")]


class Chunk(models.Model):
    """Consecutive pieces of a choice. `data` has the lists `ids`, `content` and, if any piece has some, `marks`."""

    choice = models.ForeignKey(Choice, models.CASCADE, related_name="chunks", db_index=False)
    first = models.PositiveIntegerField()
    count = models.PositiveIntegerField()
    data = JsonTextField()

    class Meta:
        default_permissions = ()
        constraints = [models.UniqueConstraint(fields=["choice", "first"], name="chunk_is_unique")]


class VersionSpan(models.Model):
    """Says that a choice's tokens from `start` on were made by this version of the weights, until the next span."""

    request = models.ForeignKey(Request, models.CASCADE, related_name="+")
    choice = models.PositiveIntegerField()  # its index
    start = models.PositiveIntegerField()
    version = AnyTextField()

    class Meta:
        default_permissions = ()
        indexes = [Index(fields=["version", "request"], name="span_version")]


class Vectors(models.Model):
    """The embeddings or scores of consecutive inputs, as float32. They are deleted once their client has them."""

    request = models.ForeignKey(Request, models.CASCADE, related_name="+", db_index=False)
    first = models.PositiveIntegerField()
    count = models.PositiveIntegerField()
    data = models.BinaryField()

    class Meta:
        default_permissions = ()
        constraints = [models.UniqueConstraint(fields=["request", "first"], name="vectors_are_unique")]


class Event(models.Model):
    """A return to the queue, or an attempt of a request that has had one. `reporting/events.py` derives the rest."""

    request = models.ForeignKey(Request, models.CASCADE, related_name="+")
    at = models.DateTimeField()
    kind = models.CharField(max_length=32)
    cause = AnyTextField(null=True)  # why the request went back to the queue
    # The engine that started it. With a return to the queue, one whose upstream has declined it.
    engine = models.ForeignKey(Process, models.PROTECT, null=True, related_name="+", db_index=False)

    class Meta:
        default_permissions = ()
        ordering = ["id"]


class IdempotencyKey(models.Model):
    user = models.ForeignKey(settings.AUTH_USER_MODEL, models.CASCADE, related_name="+", db_index=False)
    end_user = AnyTextField(default="")  # set for a browser token, so that end users do not share keys
    team = models.BigIntegerField(default=0)  # its primary key, or 0, since a constraint never takes nulls as equal
    api_key = models.ForeignKey(ApiKey, models.CASCADE, null=True, related_name="+", db_index=False)
    key = AnyTextField()  # a hash of the header, which may have a person's name in it
    fingerprint = models.CharField(max_length=64)  # of the route and the body
    requests = JsonTextField()  # the primary key of the request that each of the call's bodies started
    used_at = models.DateTimeField(db_index=True)  # when it last started a request

    class Meta:
        default_permissions = ()
        constraints = [
            models.UniqueConstraint(fields=["user", "end_user", "key", "team"], name="idempotency_key_is_unique")
        ]


class Reference(models.Model):
    """Says that a response's texts have been copied, so that an erasure can find the copy.

    An `item_reference` makes one, and so does the deletion of a response that others have built on. The copy is in a
    request's messages, or in an added item. That tie outlasts the conversation, as its turns do.
    """

    # There is no constraint, since the source may be pruned while the call that has read it is being admitted.
    source = models.ForeignKey(Request, models.CASCADE, null=True, related_name="+", db_constraint=False)
    # Once the source has been deleted, these say whose it was. The account may be deleted too.
    end_user = AnyTextField(null=True)
    user = models.ForeignKey(
        settings.AUTH_USER_MODEL, models.DO_NOTHING, null=True, related_name="+", db_constraint=False
    )
    request = models.ForeignKey(Request, models.CASCADE, null=True, related_name="+")
    conversation = models.CharField(max_length=64, null=True)
    item = models.CharField(max_length=64, null=True)
    created_at = models.DateTimeField()

    class Meta:
        default_permissions = ()
        indexes = [
            Index(fields=[name], condition=Q(**{f"{name}__isnull": False}), name=f"reference_{name}")
            for name in ("end_user", "conversation")
        ]
