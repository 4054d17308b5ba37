"""An engine that is started before it is needed, and does the part of its start that needs no device.

It reads and indexes the tokenizer, and holds no weights, no GPU and no database connection. When it takes over, it
reads again whatever has changed.
"""

import gc
import logging
from contextlib import suppress

from django.db import connections

from inference.interface.options import EngineOptions
from requests_app.core import supervision
from requests_app.worker import pins


def stand_by(options: EngineOptions) -> None:
    """Returns when the supervisor tells this process to take over. It then starts as any engine does."""
    logging.disable(logging.WARNING)  # The real start logs all of this again, and reports whatever fails here.
    with suppress(Exception):
        from inference.local.loading import read_ahead

        read_ahead(pins.applied(options))
    logging.disable(logging.NOTSET)
    connections.close_all()
    gc.freeze()
    supervision.wait_to_take_over()
