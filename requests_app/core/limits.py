"""Bounds on what one call may ask for."""

from datetime import timedelta

from django.conf import settings

BODY_BYTES: int = settings.REINS_MAX_BODY_BYTES
JSON_DEPTH: int = settings.REINS_MAX_JSON_DEPTH
PROMPTS_PER_CALL: int = settings.REINS_MAX_PROMPTS
CHOICES_PER_PROMPT: int = settings.REINS_MAX_N
CHOICES_PER_CALL: int = settings.REINS_MAX_CHOICES
STOP_STRINGS: int = settings.REINS_MAX_STOP_STRINGS
QUEUED: int = settings.REINS_MAX_QUEUED
SOCKET_REQUESTS: int = settings.REINS_MAX_SOCKET_REQUESTS
TOOLS: int = settings.REINS_MAX_TOOLS
SCHEMA_BYTES: int = settings.REINS_MAX_SCHEMA_BYTES

# These four grow with the limit on a body, if an operator raises it.
_SCALE = max(1, BODY_BYTES / 2**24)
JSON_VALUES = int(2_500_000 * _SCALE)  # about as many token ids as fit in a body
JSON_OBJECTS = int(500_000 * _SCALE)  # strings, keys, lists and objects; a chat message has about five
JSON_KEYS = int(250_000 * _SCALE)  # An object's keys are read, or sorted, without letting other threads run.
PROMPT_TOKENS = JSON_VALUES  # of all the prompts in one call
JSON_DIGITS = 500  # The time to read or write a number grows with the square of its length.
PASSED_ON_BYTES = 2**21  # of a value that goes to a chat template as it is
REF_BYTES = 2**12  # of the name that a websocket's client gives a request

SCHEMA_DEPTH = 32
SCHEMA_PROPERTIES = 2000  # Each optional property adds about half a millisecond to every step.
TOP_LOGPROBS = 20
INPUTS = 2048  # to embed or rerank in one call, as at OpenAI
STOP_TOKENS = 1000
TOKENIZED_LENGTH = 2**20
DETOKENIZED_LENGTH = 2**24
REFERRED_RESPONSES = 1000
IMAGES = 100  # in one request to a model of Reins' own engine
IMAGE_BYTES = int(10 * 2**20 * _SCALE)
IMAGE_PIXELS = 2**26  # A phone's largest photos have 50 million.
FETCHED_URLS = 100  # of images and the like, in one call
FETCH_SECONDS = 30  # for all of them
FETCHED_URL_LENGTH = 8000  # A signed URL is long.

NAME_LENGTH = 255  # of a label, an end user, a model or an idempotency key
NOTE_LENGTH = 2000
STOP_LENGTH = 1000
ABORT_NAMES = 10_000
TIMEOUT_SECONDS = 365 * 86_400
AGE_SECONDS = 100 * 365 * 86_400
TOKEN_SECONDS = 86_400
PAGE_SIZE = 1000
FILE_BYTES = 200 * 2**20
UPLOAD_BYTES = FILE_BYTES + 2**16  # with the form around it
FILES_BYTES: int = settings.REINS_MAX_FILES_BYTES  # of one user
BATCH_LINES = 50_000
CUSTOM_ID_LENGTH = 512
RESULT_BYTES = 4 * BODY_BYTES  # of one line of a batch's output
UNFINISHED_BATCHES = 100  # of one user
BATCH_WINDOW = timedelta(days=30)
WEBHOOKS = 20  # of one user
URL_LENGTH = 2000
PATH_LENGTH = 4096
TEAM_MEMBERS = 10_000
LISTED_MODELS = 1000
IDEMPOTENCY_KEY_LIFETIME = timedelta(hours=24)

REJECTIONS_PER_HOUR = 1000  # the most that one web process records for one user
REJECTED_INPUT_LENGTH = 2000


def is_name(text: str) -> bool:
    """Whether a model, an alias or an adapter may be called this."""
    return bool(text.strip()) and text.isprintable() and len(text) <= NAME_LENGTH
