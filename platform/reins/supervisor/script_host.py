"""The process behind an `LLM`. It is a supervisor of one engine and a web process in one, and it opens no port.

Standard input is a socket to the script. The host sends one line on it, when the model is loaded or cannot be. The
script sends the socket of each call. When the script ends, however it does, the host aborts its requests and ends too.

Being a process of its own, it lets the script import neither Django nor torch.
"""

import json
import os
import socket
import sys
from contextlib import suppress
from typing import Any

from django.core.exceptions import ImproperlyConfigured
from django.core.management import CommandError
from django.db import DatabaseError
from setproctitle import setproctitle

from reins import cli


def main() -> None:
    script, flags, control = int(sys.argv[1]), json.loads(sys.argv[2]), socket.socket(fileno=os.dup(0))
    control.setblocking(True)
    setproctitle(f"reins script {flags['model']}")
    os.environ["REINS_MAX_QUEUED"] = str(2**31 - 1)  # The script's model has a queue of its own.

    def tell(message: dict[str, Any]) -> None:
        with suppress(ConnectionError):
            control.sendall(f"{json.dumps(message)}\n".encode())

    try:
        cli.set_up([])
        from reins.supervisor import hosting  # It imports Django's models.

        hosting.run(flags, script, control, tell)
    except (ImproperlyConfigured, CommandError, ValueError) as error:
        tell({"error": {"message": str(error), "is_invalid": isinstance(error, ValueError)}})
    except DatabaseError as error:
        tell({"error": {"message": cli.database_failure(error), "is_invalid": False}})


if __name__ == "__main__":
    main()
