"""Files and batches. A file is stored as its lines, so that any machine can read any part of it."""

from typing import Self

from django.db import models
from django.db.models import Q
from django.db.models.functions import Now

from requests_app.models.fields import AnyTextField, JsonTextField
from requests_app.models.keys import Owned
from requests_app.models.processes import Process


class FileQuerySet(models.QuerySet["File"]):
    def available(self) -> Self:
        return self.filter(Q(expires_at=None) | Q(expires_at__gt=Now()), is_whole=True)


class File(Owned):
    """Deleting a file only makes it expire. Its lines are then removed a few at a time."""

    public_id = models.CharField("id", max_length=40, unique=True)
    filename = AnyTextField()
    purpose = models.CharField(max_length=16)
    bytes = models.PositiveBigIntegerField(default=0)
    lines = models.PositiveIntegerField(default=0)  # how many of its lines are not empty
    model = AnyTextField(null=True)  # the model that all of its lines name, if there is one
    faults = JsonTextField(null=True)  # why no batch can run it, as a batch's `errors`
    is_whole = models.BooleanField(default=False)  # nobody sees it until all of its lines are stored
    used_at = models.DateTimeField(null=True)  # when a batch of it last ended, or its results were first downloaded
    expires_at = models.DateTimeField(null=True, db_index=True)

    objects = FileQuerySet.as_manager()

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return self.public_id


class FileLine(models.Model):
    """One line, with its line break and any empty lines before it. A result has the position of its input line."""

    file = models.ForeignKey(File, models.CASCADE, related_name="+", db_index=False)
    position = models.PositiveIntegerField()
    size = models.PositiveIntegerField()
    custom_id = AnyTextField(null=True)  # null for bytes that are not a line of a batch
    end_user = AnyTextField(null=True)  # whom the line is about, so that an erasure can find it
    data = models.BinaryField()

    class Meta:
        default_permissions = ()
        constraints = [models.UniqueConstraint(fields=["file", "position"], name="file_line_is_unique")]
        indexes = [models.Index(fields=["end_user"], condition=Q(end_user__isnull=False), name="file_line_end_user")]


class Batch(Owned):
    """Its lines are admitted a few at a time, in order. A line's result is written as soon as its request ends."""

    class Status(models.TextChoices):
        IN_PROGRESS = "in_progress"
        CANCELLING = "cancelling"
        EXPIRING = "finalizing", "Expiring"
        COMPLETED = "completed"
        CANCELLED = "cancelled"
        EXPIRED = "expired"
        FAILED = "failed"

    public_id = models.CharField("id", max_length=40, unique=True)
    endpoint = models.CharField(max_length=32)
    model = AnyTextField(null=True)
    completion_window = models.CharField(max_length=16)
    metadata = JsonTextField(null=True)
    input_file = models.ForeignKey(File, models.PROTECT, related_name="batches")
    output_file = models.ForeignKey(File, models.PROTECT, null=True, related_name="+")
    error_file = models.ForeignKey(File, models.PROTECT, null=True, related_name="+")
    keep_output_seconds = models.PositiveIntegerField(null=True)

    status = models.CharField(max_length=16, choices=Status)
    errors = JsonTextField(null=True)
    waiting = AnyTextField(null=True)  # why its next line cannot be admitted just now
    # The web process that runs it.
    web = models.ForeignKey(Process, models.SET_NULL, null=True, related_name="+", db_index=False)

    total = models.PositiveIntegerField(default=0)
    taken = models.PositiveIntegerField(default=0)  # the lines before this position have a request or a result
    completed = models.PositiveIntegerField(default=0)
    failed = models.PositiveIntegerField(default=0)
    # The sums of the lines that have a result.
    prompt_tokens = models.PositiveBigIntegerField(default=0)
    cached_tokens = models.PositiveBigIntegerField(default=0)
    completion_tokens = models.PositiveBigIntegerField(default=0)
    reasoning_tokens = models.PositiveBigIntegerField(default=0)

    expires_at = models.DateTimeField()
    stopping_at = models.DateTimeField(null=True)  # when it was cancelled, or found to have expired
    finished_at = models.DateTimeField(null=True)

    class Meta:
        verbose_name_plural = "batches"
        default_permissions = ()
        indexes = [models.Index(fields=["user"], condition=Q(finished_at=None), name="batch_unfinished")]

    def __str__(self) -> str:
        return self.public_id


class PendingLine(models.Model):
    """A line that has a request and no result yet. Until it has one, the request keeps its texts and vectors."""

    request = models.OneToOneField("Request", models.PROTECT, primary_key=True, related_name="pending_line")
    batch = models.ForeignKey(Batch, models.PROTECT, related_name="+")
    position = models.PositiveIntegerField()

    class Meta:
        default_permissions = ()
