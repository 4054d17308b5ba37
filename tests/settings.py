"""Reins' own settings, with a temporary data folder, and without the Reins variables of the developer's shell."""

import atexit
import os
import shutil
import tempfile

_OWN = "REINS_", "OTEL_"
for _name in [name for name in os.environ if name.startswith(_OWN) or name in ("DATABASE_URL", "REDIS_URL")]:
    del os.environ[_name]
os.environ["REINS_DATA_DIR"] = tempfile.mkdtemp(prefix="reins-tests-")
atexit.register(shutil.rmtree, os.environ["REINS_DATA_DIR"], ignore_errors=True)

from reins.settings import *  # noqa: E402, F403
from reins.settings import DATABASES, REINS_DATA_DIR  # noqa: E402

# The test database is a file, so that several threads can each open a connection to it.
DATABASES["default"]["TEST"] = {"NAME": str(REINS_DATA_DIR / "test.sqlite3")}
