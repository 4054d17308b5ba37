"""Times `reins copy-database` on a month of records, and prints a JSON line for each kind of source."""

import json
import os
import subprocess
import sys
import time
from argparse import ArgumentParser

from benchmarks.deployment import SETUPS, temporary_deployment
from benchmarks.services import Postgres

ADD_MODEL = "ModelRevision.objects.create(name='tiny', fingerprint='0', published_at='2030-01-01T00:00Z')"


def main() -> None:
    parser = ArgumentParser("python -m benchmarks.history.copying", description=__doc__)
    parser.add_argument("--setup", choices=SETUPS, nargs="+", default=SETUPS, help="the source")
    parser.add_argument("--records", type=int, default=100_000)
    options = parser.parse_args()
    for setup in options.setup:
        with temporary_deployment(setup) as source, Postgres() as target:
            source.new_key("bench")
            source.run("shell", "-c", ADD_MODEL).check_returncode()
            fill = [sys.executable, "-m", "benchmarks.history.fill", str(options.records)]
            subprocess.run(fill, env=source.environment, check=True)
            started = time.perf_counter()
            _, status, usage = os.wait4(source.spawn("copy-database", target.url()).pid, 0)
            seconds = round(time.perf_counter() - started, 1)
            print(source.log, file=sys.stderr)
            if status:
                sys.exit("The copy has failed.")
            most_mib = usage.ru_maxrss >> (20 if sys.platform == "darwin" else 10)
            print(json.dumps({"source": setup, "records": options.records, "seconds": seconds, "most_mib": most_mib}))


if __name__ == "__main__":
    main()
