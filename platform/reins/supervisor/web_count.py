"""How many web processes `reins serve` starts."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path

from django.conf import settings
from django.db import connection

from inference.interface.options import EngineOptions
from requests_app.core import database

MOST = 64
MOST_BY_DEFAULT = 4  # each takes memory and database connections, and one GPU cannot keep more of them busy
CORES_FOR_ENGINE = 2  # on a GPU: one for the model loop, and one for the worker
CORES_FOR_WEB = 3  # one for its event loop, and the others for tokenizing, for the database and for clients
WEB_CONNECTIONS, SIGN_ON_CONNECTIONS, ENGINE_CONNECTIONS = 31, 8, 3
SPARE_CONNECTIONS = 5  # for the supervisor and for commands
NVIDIA_FILES = Path("/dev/nvidiactl"), Path("/usr/lib/wsl/lib/nvidia-smi")

log = logging.getLogger(__name__)


def choose(given: int | None, engines: Sequence[EngineOptions]) -> int:
    wanted = given or _for_cores(engines)
    if wanted == 1 or not database.is_postgresql():
        return wanted
    each = WEB_CONNECTIONS + SIGN_ON_CONNECTIONS * bool(settings.REINS_OIDC_ISSUER)
    free, others = _free_connections(), ENGINE_CONNECTIONS * len(engines) + SPARE_CONNECTIONS
    if (needed := wanted * each + others) <= free:
        return wanted
    shortage = f"{wanted} web processes may need {needed} connections to PostgreSQL, which has {free} free"
    if given:
        log.warning("%s, so calls may fail under load. Raise its max_connections.", shortage)
        return given
    log.info("%s, so fewer are started. Raise its max_connections to get them all.", shortage)
    return max(1, (free - others) // each)


def _for_cores(engines: Sequence[EngineOptions]) -> int:
    if any(map(computes_on_cpu, engines)):  # it takes every core
        return 1
    left = _count_cores() - sum(1 if each.upstream else CORES_FOR_ENGINE for each in engines)
    return max(1, min(left // CORES_FOR_WEB, MOST_BY_DEFAULT))


def _count_cores() -> int:
    import joblib  # it knows a container's quota, but is slow to import

    return joblib.cpu_count()


def computes_on_cpu(engine: EngineOptions) -> bool:
    """It looks for NVIDIA's driver, because asking torch would take seconds."""
    if engine.upstream or engine.device != "auto":
        return not engine.upstream and engine.device == "cpu"
    return os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or not any(map(Path.exists, NVIDIA_FILES))


def _free_connections() -> int:
    """The server, the database and the role each have a limit, where -1 means none."""
    with connection.cursor() as cursor:
        cursor.execute("""
            SELECT least(
                current_setting('max_connections')::int - current_setting('superuser_reserved_connections')::int
                    - (SELECT count(datid) FROM pg_stat_activity),
                (SELECT nullif(datconnlimit, -1) FROM pg_database WHERE datname = current_database())
                    - (SELECT count(*) FROM pg_stat_activity WHERE datname = current_database()),
                (SELECT nullif(rolconnlimit, -1) FROM pg_roles WHERE rolname = session_user)
                    - (SELECT count(datid) FROM pg_stat_activity WHERE usename = session_user)
            ) + 1""")  # this connection is closed before any child starts
        [free] = cursor.fetchone()
    return free
