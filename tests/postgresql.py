"""The settings for `make test-postgresql`: private PostgreSQL and Redis servers, which end with the run."""

import atexit
import os
from contextlib import ExitStack

from benchmarks.services import Redis
from reins.backends import config
from tests.harness import databases
from tests.settings import *  # noqa: F403
from tests.settings import REINS_DATA_DIR

_running = ExitStack()
atexit.register(_running.close)
POSTGRES = _running.enter_context(databases.postgres())
os.environ["DATABASE_URL"] = POSTGRES.new_database()
os.environ["REDIS_URL"] = _running.enter_context(Redis()).url()

DATABASES = {"default": config.database(REINS_DATA_DIR) | {"TEST": {"TEMPLATE": databases.MIGRATED}}}
CHANNEL_LAYERS = {"default": config.channel_layer(REINS_DATA_DIR)}
