import re
from pathlib import Path

from reins import environment, logs
from reins.backends import config

REINS_DATA_DIR = environment.data_folder()
REINS_PATH_PREFIX = environment.path_prefix("REINS_PATH_PREFIX")
REINS_HTTPS = environment.flag("REINS_HTTPS", False)
REINS_ALLOWED_HOSTS = environment.words("REINS_ALLOWED_HOSTS")
REINS_ADMIN_ORIGINS = environment.origins("REINS_ADMIN_ORIGINS")
REINS_CORS_ORIGINS = environment.origins("REINS_CORS_ORIGINS")
REINS_DEBUG = environment.flag("REINS_DEBUG", False)
REINS_FUSED = environment.flag("REINS_FUSED", True)
REINS_TRUST_REMOTE_CODE = environment.flag("REINS_TRUST_REMOTE_CODE", False)
REINS_ALWAYS_STORE = environment.flag("REINS_ALWAYS_STORE", False)
REINS_SHARE_PREFIXES = environment.flag("REINS_SHARE_PREFIXES", False)
REINS_UPSTREAM_KEY = environment.token("REINS_UPSTREAM_KEY")
REINS_WEBHOOK_NETWORKS = environment.networks("REINS_WEBHOOK_NETWORKS")
REINS_IMAGE_NETWORKS = environment.networks("REINS_IMAGE_NETWORKS")
REINS_KEEPALIVE_SECONDS = environment.seconds("REINS_KEEPALIVE_SECONDS", 15)
REINS_PING_SECONDS = environment.seconds("REINS_PING_SECONDS", 20, least=1)
REINS_DRAIN_SECONDS = environment.seconds("REINS_DRAIN_SECONDS", 5, least=0)
REINS_EXPIRY_SECONDS = environment.seconds("REINS_EXPIRY_SECONDS", 10, least=3)
REINS_STALL_SECONDS = environment.seconds("REINS_STALL_SECONDS", 60, least=3)
REINS_KEEP_TEXTS_SECONDS = environment.optional_seconds("REINS_KEEP_TEXTS_SECONDS", least=1)
REINS_TRUSTED_PROXIES = environment.networks("REINS_TRUSTED_PROXIES")
REINS_LOCAL_USER = environment.phrase("REINS_LOCAL_USER", "")
REINS_END_USER_HEADER = environment.header_name("REINS_END_USER_HEADER")
REINS_SESSION_HEADER = environment.header_name("REINS_SESSION_HEADER")
REINS_OWN_KEYS = environment.count("REINS_OWN_KEYS", 10, most=1000)
REINS_OWN_KEY_DAYS = environment.count("REINS_OWN_KEY_DAYS", 90, most=36_500)
REINS_OWN_KEYS_NEED_TEAM = environment.flag("REINS_OWN_KEYS_NEED_TEAM", False)

REINS_OIDC_ISSUER = environment.secure_url("REINS_OIDC_ISSUER").rstrip("/")
REINS_OIDC_CLIENT_ID = environment.token("REINS_OIDC_CLIENT_ID")
REINS_OIDC_CLIENT_SECRET = environment.token("REINS_OIDC_CLIENT_SECRET")
REINS_OIDC_REDIRECT_URI = environment.secure_url("REINS_OIDC_REDIRECT_URI")
REINS_OIDC_SCOPES = environment.words("REINS_OIDC_SCOPES") or ["profile", "email"]
REINS_OIDC_USERNAME_CLAIM = environment.phrase("REINS_OIDC_USERNAME_CLAIM", "preferred_username")
REINS_OIDC_GROUPS_CLAIM = environment.phrase("REINS_OIDC_GROUPS_CLAIM", "groups")
REINS_OIDC_GROUPS = environment.mapping("REINS_OIDC_GROUPS")
REINS_OIDC_ALLOWED_GROUPS = environment.phrases("REINS_OIDC_ALLOWED_GROUPS")
REINS_OIDC_SESSION_SECONDS = environment.count("REINS_OIDC_SESSION_SECONDS", 12 * 3600, most=365 * 86_400)
environment.require_sign_on(
    REINS_OIDC_ISSUER=REINS_OIDC_ISSUER,
    REINS_OIDC_CLIENT_ID=REINS_OIDC_CLIENT_ID,
    REINS_OIDC_CLIENT_SECRET=REINS_OIDC_CLIENT_SECRET,
)
TRACING_PROTOCOL = environment.tracing_protocol()

REINS_MAX_BODY_BYTES = environment.count("REINS_MAX_BODY_BYTES", 16 * 2**20)
REINS_MAX_JSON_DEPTH = environment.count("REINS_MAX_JSON_DEPTH", 64, most=256)  # deeper would exhaust Python's stack
REINS_MAX_PROMPTS = environment.count("REINS_MAX_PROMPTS", 4096, most=30_000)  # SQLite bounds a statement's parameters
REINS_MAX_CHOICES = environment.count("REINS_MAX_CHOICES", 4096, most=30_000)
REINS_MAX_N = environment.count("REINS_MAX_N", 128)
REINS_MAX_STOP_STRINGS = environment.count("REINS_MAX_STOP_STRINGS", 64)
REINS_MAX_TOOLS = environment.count("REINS_MAX_TOOLS", 128)
REINS_MAX_SCHEMA_BYTES = environment.count("REINS_MAX_SCHEMA_BYTES", 2**18)
REINS_MAX_QUEUED = environment.count("REINS_MAX_QUEUED", 10_000)
REINS_MAX_SOCKET_REQUESTS = environment.count("REINS_MAX_SOCKET_REQUESTS", 2048)
REINS_MAX_FILES_BYTES = environment.count("REINS_MAX_FILES_BYTES", 10 * 2**30, most=2**59)
REINS_MAX_UNSENT_BYTES = environment.count("REINS_MAX_UNSENT_BYTES", 2**20)

SECRET_KEY = environment.secret_key(REINS_DATA_DIR)
DEBUG = REINS_DEBUG
ALLOWED_HOSTS = [*REINS_ALLOWED_HOSTS] or ["*"]
CSRF_TRUSTED_ORIGINS = [*REINS_ADMIN_ORIGINS]
SESSION_COOKIE_NAME = "reins_session"  # cookies ignore the port, and localhost runs other Django sites
CSRF_COOKIE_NAME = "reins_csrftoken"
SESSION_COOKIE_PATH = CSRF_COOKIE_PATH = f"{REINS_PATH_PREFIX}/"
FORCE_SCRIPT_NAME = REINS_PATH_PREFIX or None
DATA_UPLOAD_MAX_NUMBER_FILES = 1
DATA_UPLOAD_MAX_MEMORY_SIZE = FILE_UPLOAD_MAX_MEMORY_SIZE = REINS_MAX_BODY_BYTES

if REINS_HTTPS:
    SECURE_PROXY_SSL_HEADER = ("HTTP_X_FORWARDED_PROTO", "https")
    SECURE_SSL_REDIRECT = SESSION_COOKIE_SECURE = CSRF_COOKIE_SECURE = True
    SECURE_REDIRECT_EXEMPT = ["^" + re.escape(f"{REINS_PATH_PREFIX}/health".lstrip("/"))]
    SECURE_HSTS_SECONDS = 365 * 86_400
    # Whether to bind subdomains and browsers' preload lists to HTTPS is the domain owner's decision.
    SILENCED_SYSTEM_CHECKS = ["security.W005", "security.W021"]

INSTALLED_APPS = [
    "reins",
    "requests_app",
    "django.contrib.admin",
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "django.contrib.sessions",
    "django.contrib.messages",
    "django.contrib.staticfiles",
    "corsheaders",
    "rest_framework",
    "drf_spectacular_sidecar",  # Swagger UI's static files
]

# While MIDDLEWARE is exactly this, API calls with a key skip most of it. Otherwise they run all of it.
STANDARD_MIDDLEWARE = (
    "reins.server.handlers.CorsMiddleware",
    "django.middleware.security.SecurityMiddleware",
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.common.CommonMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
    "django.middleware.clickjacking.XFrameOptionsMiddleware",
)
MIDDLEWARE = list(STANDARD_MIDDLEWARE)

ROOT_URLCONF = "reins.urls"
API_PATHS = (
    r"^/(v1|v2|api|inference|rerank|health|metrics|tokenize|tokenizer_info|detokenize|pause|resume|is_paused"
    r"|sleep|wake_up|is_sleeping|update_weights_from_disk|weight_info|reset_prefix_cache)(/|$)"
)
STATIC_URL = f"{REINS_PATH_PREFIX}/static/"
SERVESTATIC_USE_FINDERS = True  # files are served from the installed apps, so there is no collectstatic step
SERVESTATIC_AUTOREFRESH = False
SERVESTATIC_MAX_AGE = 3600
TIME_ZONE = "UTC"
USE_I18N = False
LOGGING = logs.CONFIG
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"

_package = Path(__file__).resolve().parent
TEMPLATES = [
    {
        "BACKEND": "django.template.backends.django.DjangoTemplates",
        # A wheel carries the templates inside this package; a checkout keeps them at its top.
        "DIRS": [_package / "templates" if (_package / "templates").is_dir() else _package.parents[1] / "templates"],
        "APP_DIRS": True,
        "OPTIONS": {
            "context_processors": [
                "django.template.context_processors.request",
                "django.contrib.auth.context_processors.auth",
                "django.contrib.messages.context_processors.messages",
            ]
        },
    }
]

DATABASES = {"default": config.database(REINS_DATA_DIR)}
CHANNEL_LAYERS = {"default": config.channel_layer(REINS_DATA_DIR)}

AUTHENTICATION_BACKENDS = ["requests_app.permissions.PermissionBackend"]
AUTH_PASSWORD_VALIDATORS = [
    {"NAME": "django.contrib.auth.password_validation.MinimumLengthValidator"},
    {"NAME": "django.contrib.auth.password_validation.CommonPasswordValidator"},
]

REST_FRAMEWORK = {
    "DEFAULT_RENDERER_CLASSES": ["rest_framework.renderers.JSONRenderer"],
    "EXCEPTION_HANDLER": "requests_app.api.failures.handle_exception",
    "UNICODE_JSON": False,  # half a surrogate pair can be written only as an escape
}

CORS_ALLOW_ALL_ORIGINS = "*" in REINS_CORS_ORIGINS
CORS_ALLOWED_ORIGINS = [origin for origin in REINS_CORS_ORIGINS if origin != "*"]
CORS_EXPOSE_HEADERS = ["X-Request-Id", "Retry-After", "X-Should-Retry"]
CORS_URLS_REGEX = API_PATHS
