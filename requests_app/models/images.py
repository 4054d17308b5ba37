from django.db import models

from requests_app.models.fields import JsonTextField
from requests_app.models.requests import Request


class Image(models.Model):
    """A file that callers have sent to a model. It is stored once, and is deleted with its last use."""

    digest = models.CharField(max_length=64, unique=True)  # SHA-256
    media_type = models.CharField(max_length=16)
    width = models.PositiveIntegerField()
    height = models.PositiveIntegerField()
    size = models.PositiveIntegerField()
    data = models.BinaryField()

    class Meta:
        default_permissions = ()


class ImageUse(models.Model):
    """An image in a request's prompt. It goes when the request's texts do."""

    request = models.ForeignKey(Request, models.CASCADE, related_name="+")
    digest = models.CharField(max_length=64)
    place = JsonTextField(null=True)  # the other fields of a PromptImage. Null if it is forwarded to an upstream

    class Meta:
        default_permissions = ()
        indexes = [models.Index(fields=["digest", "request"], name="use_digest")]
