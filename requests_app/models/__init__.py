# ruff: noqa: F401
from requests_app.models.aggregates import Count, PrunedDay, Reading, RecentTokens, Tally
from requests_app.models.batches import Batch, File, FileLine, PendingLine
from requests_app.models.controls import Adapter, ModelControl, WeightVersion
from requests_app.models.conversations import Conversation, ConversationItem, Passage
from requests_app.models.images import Image, ImageUse
from requests_app.models.keys import ApiKey, BrowserToken, Secret
from requests_app.models.mentions import Mention
from requests_app.models.operations import AuditEntry, ErasureUnderWay, Pause
from requests_app.models.processes import Engine, ModelRevision, Pin, Process
from requests_app.models.requests import (
    Body,
    Choice,
    Chunk,
    Event,
    IdempotencyKey,
    Reference,
    Request,
    Vectors,
    VersionSpan,
)
from requests_app.models.sign_ins import Identity, SignInFailure
from requests_app.models.teams import Membership, Price, Team
from requests_app.models.webhooks import Delivery, Webhook
