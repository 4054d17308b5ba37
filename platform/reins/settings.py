import os
from pathlib import Path

from django.core.exceptions import ImproperlyConfigured

from reins import environment

for _name in ("DATABASE_URL", "REDIS_URL"):
    if os.environ.get(_name):
        raise ImproperlyConfigured(f"{_name} is set, but this version runs on SQLite and local sockets only. Unset it.")

REINS_DATA_DIR = environment.data_folder()
REINS_FUSED = environment.flag("REINS_FUSED", True)
REINS_TRUST_REMOTE_CODE = environment.flag("REINS_TRUST_REMOTE_CODE", False)
REINS_SHARE_PREFIXES = environment.flag("REINS_SHARE_PREFIXES", False)
REINS_KEEPALIVE_SECONDS = environment.seconds("REINS_KEEPALIVE_SECONDS", 15)

SECRET_KEY = environment.secret_key(REINS_DATA_DIR)
DEBUG = environment.flag("REINS_DEBUG", False)
ALLOWED_HOSTS = environment.words("REINS_ALLOWED_HOSTS") or ["*"]
CSRF_TRUSTED_ORIGINS = environment.origins("REINS_ADMIN_ORIGINS")
SESSION_COOKIE_NAME = "reins_session"  # cookies ignore the port, and localhost runs other Django sites
CSRF_COOKIE_NAME = "reins_csrftoken"
DATA_UPLOAD_MAX_MEMORY_SIZE = 16 * 2**20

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
]

# All of these can run asynchronously. One that cannot would hide a client's disconnect from the view.
MIDDLEWARE = [
    "reins.cors.CorsMiddleware",
    "django.middleware.security.SecurityMiddleware",
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.common.CommonMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
    "django.middleware.clickjacking.XFrameOptionsMiddleware",
]

ROOT_URLCONF = "reins.urls"
STATIC_URL = "/static/"
TIME_ZONE = "UTC"
USE_I18N = False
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

DATABASES = {
    "default": {
        "ENGINE": "django.db.backends.sqlite3",
        "NAME": environment.private_file(REINS_DATA_DIR / "reins.sqlite3"),
        "OPTIONS": {
            "init_command": "PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL",
            "transaction_mode": "IMMEDIATE",
            "timeout": 20,
        },
    }
}

CHANNEL_LAYERS = {
    "default": {"BACKEND": "reins.local_layer.LocalChannelLayer", "CONFIG": {"folder": REINS_DATA_DIR / "sockets"}}
}

AUTH_PASSWORD_VALIDATORS = [
    {"NAME": "django.contrib.auth.password_validation.MinimumLengthValidator"},
    {"NAME": "django.contrib.auth.password_validation.CommonPasswordValidator"},
]

REST_FRAMEWORK = {
    "DEFAULT_RENDERER_CLASSES": ["rest_framework.renderers.JSONRenderer"],
    "EXCEPTION_HANDLER": "requests_app.api.failures.handle_exception",
    "UNICODE_JSON": False,  # half a surrogate pair can be written only as an escape
}

_cors_origins = environment.origins("REINS_CORS_ORIGINS")
CORS_ALLOW_ALL_ORIGINS = "*" in _cors_origins
CORS_ALLOWED_ORIGINS = [origin for origin in _cors_origins if origin != "*"]
CORS_EXPOSE_HEADERS = ["X-Request-Id", "Retry-After", "X-Should-Retry"]
CORS_URLS_REGEX = r"^/(v1|api|health)(/|$)"

LOGGING = {
    "version": 1,
    "disable_existing_loggers": False,
    "formatters": {"line": {"format": "%(asctime)s %(levelname)s %(message)s", "datefmt": "%Y-%m-%d %H:%M:%S"}},
    "filters": {"exceptions": {"()": "django.utils.log.CallbackFilter", "callback": lambda record: record.exc_info}},
    "handlers": {"stderr": {"class": "logging.StreamHandler", "formatter": "line"}},
    "root": {"handlers": ["stderr"], "level": "WARNING"},
    "loggers": {
        "django": {"handlers": [], "level": "WARNING"},
        # The access log already has a line for each reply.
        "django.request": {"level": "ERROR", "filters": ["exceptions"]},
        "django.security.DisallowedHost": {"level": "CRITICAL"},
        "reins": {"level": "INFO"},
        "requests_app": {"level": "INFO"},
        "inference": {"level": "INFO"},
    },
}
