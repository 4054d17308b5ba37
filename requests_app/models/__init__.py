from requests_app.models.keys import ApiKey
from requests_app.models.processes import Engine, ModelRevision, Process
from requests_app.models.requests import Body, Choice, Chunk, Event, Request
from requests_app.models.shared import IdempotencyKey, Secret

__all__ = [
    "ApiKey",
    "Body",
    "Choice",
    "Chunk",
    "Engine",
    "Event",
    "IdempotencyKey",
    "ModelRevision",
    "Process",
    "Request",
    "Secret",
]
