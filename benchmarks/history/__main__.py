import json
import subprocess
import sys
import time
from argparse import ArgumentParser
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from functools import partial
from itertools import pairwise
from statistics import median
from typing import Any

import httpx
import psutil
from websockets.sync.client import connect

from benchmarks import fake
from benchmarks.browser import sign_in
from benchmarks.deployment import SETUPS, Deployment, temporary_deployment
from benchmarks.services import until

PASSWORD = "a password for a benchmark"
PAGES = "/admin/requests_app"
LIST = f"{PAGES}/request/"
LEADS = {"the largest team": "team-0", "a small team": "team-19"}


def milliseconds(call: Callable[[], Any]) -> float:
    started = time.perf_counter()
    call()
    return round(1000 * (time.perf_counter() - started), 1)


class Bench:
    def __init__(self, setup: str, deployment: Deployment) -> None:
        self._setup, self._deployment = setup, deployment
        self._keys = {"user": deployment.new_key("bench"), "operator": deployment.new_key("olga", "--operator")}
        deployment.run(
            "createsuperuser", "--noinput", "--username=admin", "--email=", DJANGO_SUPERUSER_PASSWORD=PASSWORD
        )

    def report(self, measured: str, **figures: Any) -> None:
        print(json.dumps({"setup": self._setup, "measured": measured, **figures}), flush=True)

    @contextmanager
    def serving(self) -> Iterator[None]:
        """Starts a web process and an engine. The engine is paused, so that its work is not timed."""
        self.web, url = self._deployment.start_web()
        engine = self._deployment.start_engine("tiny")
        self._client = client = partial(httpx.Client, base_url=url, trust_env=False, timeout=600, follow_redirects=True)
        self.user, self.operator = (client(headers={"Authorization": f"Bearer {key}"}) for key in self._keys.values())
        self.admin = sign_in(client(), "admin", PASSWORD)
        until(lambda: self.operator.get("/v1/models").json()["data"])
        self._engine = {"engine": self.operator.get("/api/engines/").json()["results"][0]["id"]}
        self.operator.post("/api/pause/", json=self._engine).raise_for_status()
        yield
        for process in self.web, engine:
            process.terminate()
            process.wait()

    def writes(self, records: int) -> None:
        """Times admission and aborts for the user who owns half of the records, with every quota set.

        Once there are records, the key is in the largest team, which gets the same quotas.
        """
        [key] = self.operator.get("/api/keys/?user=bench").json()["results"]
        quotas = {"max_live_requests": 10, "requests_per_minute": 10**6, "tokens_per_day": 10**12}
        for path in f"/api/keys/{key['id']}/", *[f"/api/teams/{key['team']}/"] * bool(key["team"]):
            self.operator.patch(path, json=quotas).raise_for_status()

        def post(client: httpx.Client, path: str, body: Any) -> float:
            return milliseconds(lambda: client.post(path, json=body).raise_for_status())

        aborts = {"label": (self.user, {"req_ids": ["nightly"]}), "user": (self.operator, {"user": "bench"})}
        times: dict[str, list[float]] = {"admission": [], "label": [], "user": []}
        for name, (client, body) in [*aborts.items()] * 100:
            times["admission"].append(post(self.user, "/api/requests/", {"prompt": "Hello", "request_id": "nightly"}))
            times[name].append(post(client, "/v1/abort_requests", body))
        self.report("admission, and abort by", records=records, **{name: median(each) for name, each in times.items()})

    def reads(self) -> None:
        def ago(days: float) -> str:
            return f"{datetime.now(UTC) - timedelta(days=days):%Y-%m-%dT%H:%M}"

        [old] = self.operator.get(f"/api/requests/?page_size=1&user=bench&created_before={ago(29)}").json()["results"]
        month = f"created_after={ago(30)[:10]}"
        filters = [
            *("", "status=completed", "status=failed", "status=running", "user=bench", "user=user-150"),
            *(f"key={old['key']}", "end_user=person-7", "model=other", "model=rare", "abort_reason=timeout"),
            *("label=nightly", "label=none", month, f"created_after={ago(21)}&created_before={ago(20)}"),
            *("user=bench&status=failed", "user=bench&model=rare", "user=user-150&status=completed&model=tiny"),
            *("user=bench&end_user=person-7", "status=aborted&abort_reason=timeout", "user=bench&status=running"),
        ]
        searches = [f"q={old['id']}", f"q={old['id'][:14]}", "q=nightly", "q=job-5000", "q=none", "stage=live", "p=90"]
        searches += ["q=bench", "q=team-0", "status=aborted,failed", "last=24h", "o=-6", "o=10&user=bench"]
        pages = [
            *("/admin/", f"{LIST}{old['id']}/change/", f"{LIST}thread/?session=session-1", f"{LIST}abort-all/"),
            *(f"{PAGES}/tally/?{month}&group_by={group}" for group in ("team", "user", "model")),
            *(f"{PAGES}/{name}/" for name in ("apikey", "team", "auditentry", "engine", "batch", "delivery")),
            *(f"{PAGES}/apikey/{old['key']}/change/", f"{PAGES}/auditentry/?q={old['id']}", "/admin/auth/user/"),
        ]
        groups = ["", *(f"&group_by={each}" for each in ("day,user", "month,key,model,status")), "&end_user=person-7"]
        for kind, client, paths in [
            ("list", self.operator, [f"/api/requests/?{each}" for each in filters]),
            ("own list", self.user, [f"/api/requests/?{each}" for each in ("", "status=failed", "label=none")]),
            ("admin list", self.admin, [f"{LIST}?{each}" for each in filters]),
            ("admin search", self.admin, [f"{LIST}?{each}" for each in searches]),
            ("usage", self.operator, [f"/api/usage/?{month}{each}" for each in groups]),
            (
                "usage, between instants",
                self.operator,
                [f"/api/usage/?created_after={ago(29.5)}&created_before={ago(0)}"],
            ),
            ("usage by end user", self.operator, [f"/api/usage/?{month}&group_by=end_user"]),
            ("other pages", self.admin, pages),
            ("metrics", self.operator, ["/metrics"]),
            *self._as_team_admins(filters),
        ]:
            times = {path: self._typical(partial(_get, client, path)) for path in paths}
            slow = {path: each for path, each in times.items() if each >= 300}
            self.report(kind, median=median(times.values()), slowest=max(times.values()), over_300=slow)
        self.report("dashboard's first frame", median=self._typical(self._dashboard))

    def _as_team_admins(self, filters: list[str]) -> Iterator[tuple[str, httpx.Client, list[str]]]:
        for size, team in LEADS.items():
            name = f"lead-of-{team}"
            self.operator.patch(f"/api/teams/{team}/", json={"admins": [name]}).raise_for_status()
            key = self.operator.post("/api/keys/", json={"user": name}).json()["key"]
            script = f"user = User.objects.get(username={name!r}); user.set_password({PASSWORD!r}); user.save()"
            self._deployment.run("shell", "-c", script).check_returncode()
            client, login = (
                self._client(headers={"Authorization": f"Bearer {key}"}),
                sign_in(self._client(), name, PASSWORD),
            )
            yield f"list, for the admin of {size}", client, [f"/api/requests/?{each}" for each in filters]
            yield f"admin list, for the admin of {size}", login, [f"{LIST}?{each}" for each in filters]
            yield f"other pages, for the admin of {size}", login, ["/admin/", f"{PAGES}/tally/", f"{PAGES}/apikey/"]

    def erase(self) -> None:
        """Erases an end user while a stream runs, and notes the stream's longest silence."""
        self.operator.post("/api/resume/", json=self._engine).raise_for_status()
        body = {"prompt": "Once upon a time", "max_tokens": -1, "ignore_eos": True, "stream": True}
        with self.user.stream("POST", "/v1/completions", json=body) as stream, ThreadPoolExecutor() as pool:
            events = filter(None, stream.raise_for_status().iter_lines())
            next(events)
            times = [time.perf_counter()]
            erasing = pool.submit(self.operator.post, "/api/erase/", json={"end_user": "leaver"})
            while not erasing.done():
                next(events)
                times.append(time.perf_counter())
        reply, gap = erasing.result().raise_for_status(), max(after - before for before, after in pairwise(times))
        self.report("erasure", ms=round(1000 * reply.elapsed.total_seconds()), gap=round(1000 * gap), **reply.json())

    def export(self) -> None:
        web, lines, sizes = psutil.Process(self.web.pid), 0, []
        started = time.perf_counter()
        with self.operator.stream("GET", "/api/requests/export.csv") as reply:
            for data in reply.iter_bytes(2**20):
                lines += data.count(b"\n")
                sizes.append(web.memory_info().rss >> 20)
        seconds = round(time.perf_counter() - started)
        self.report("export.csv", lines=lines, seconds=seconds, first_mib=sizes[0], most_mib=max(sizes))

    def _typical(self, call: Callable[[], Any]) -> float:
        return median(milliseconds(call) for _ in range(3))

    def _dashboard(self) -> None:
        url = str(self.admin.base_url).replace("http", "ws", 1)
        with connect(f"{url}/ws/dashboard", additional_headers=self.operator.headers.items(), proxy=None) as socket:
            if "history" not in (frame := json.loads(socket.recv())):
                raise RuntimeError(frame)


def _get(client: httpx.Client, path: str) -> None:
    client.get(path).raise_for_status()


def main() -> None:
    parser = ArgumentParser("python -m benchmarks.history", description="Prints a JSON line, in ms, for each measure.")
    parser.add_argument("--setup", choices=SETUPS, nargs="+", default=SETUPS)
    parser.add_argument("--records", type=int, default=1_000_000)
    parser.add_argument("--skip-export", action="store_true", help="leave out the export, which takes minutes")
    options = parser.parse_args()
    for setup in options.setup:
        with temporary_deployment(setup, REINS_DRAIN_SECONDS="0", **fake.variables()) as deployment:
            bench = Bench(setup, deployment)
            with bench.serving():
                bench.writes(0)
            fill = [sys.executable, "-m", "benchmarks.history.fill", str(options.records)]
            subprocess.run(fill, env=deployment.environment, check=True)
            with bench.serving():
                bench.writes(options.records)
                bench.reads()
                bench.erase()
                if not options.skip_export:
                    bench.export()


if __name__ == "__main__":
    main()
