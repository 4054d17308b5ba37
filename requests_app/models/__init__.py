from requests_app.models.keys import ApiKey
from requests_app.models.processes import Engine, ModelRevision, Process
from requests_app.models.requests import Body, Choice, Chunk, Event, Request

__all__ = ["ApiKey", "Body", "Choice", "Chunk", "Engine", "Event", "ModelRevision", "Process", "Request"]
