"""Installs and upgrades the chart with Helm, and runs its pods on PostgreSQL and Redis. .ci/check_chart calls it.

Engines have the fake backend, which needs no GPU and no weights. local_cluster.py says what else is simulated.
"""

import re
import signal
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import psycopg
from local_cluster import NAMESPACE, ApiServer, Etcd, Pod
from run_container_steps import CHECKOUT

from benchmarks import fake
from benchmarks.services import TIMEOUT, Postgres, Redis, until
from requests_app.core.supervision import EXIT_SECONDS
from tests.harness import scripted_upstream as script
from tests.harness.site import HELLO, Client, text_of

CHART = CHECKOUT / "charts/reins"
VALUES = f"--values={CHART}/ci/full-values.yaml"
GPU_MODEL, CPU_MODEL = "Qwen/Qwen3-8B", "模型 $(HOME)"
THROUGH_INGRESS = {"Host": "llm.example.com", "X-Forwarded-Proto": "https"}
# The images with this tag stand for a later release: they have one more app, and so more migrations.
NEXT_TAG, NEXT_SETTINGS = "next", "from reins.settings import *\nINSTALLED_APPS += ['django.contrib.sites']\n"
MISTAKES = {  # each value, and what its error must say
    'image.repository=""': "repository",
    'image.repository="registry.example.com:5000/reins:0.1.0"': "cannot have a tag",
    "web.replica=2": "replica",
    'models.a={"flags": {"max_len": 1}}': "max_len",
    'models.a={"flags": {"quantize": "int3"}}': "int8",
    'models.a={"flags": {"upstream_api": "chat"}}': "upstream",
    'models.a={"aliases": ["default"]}': 'the name "default" is already taken',
    'models.a={"loras": {"hosted": "/a"}}': 'the name "hosted" is already taken',
    'models.a={"fallbacks": ["default"]}': "not another model's own name",
    'models.a={"replicas": 2, "storage": {"size": "1Gi"}}': "serves one replica",
    'models.a={"upstreamKey": {"name": "a", "key": "b"}}': "needs `flags.upstream`",
    "models.hosted.gpu=true": "no meaning with an upstream",
    'env.DATABASE_URL="postgresql://"': "secrets.databaseUrl",
    'env.REINS_UPSTREAM_KEY="a"': "upstreamKey",
    'env.HF_TOKEN={"valueFrom": {"secretKeyRef": {"name": "a", "key": "b"}}}': "straight after its name",
    "web.env.REINS_DRAIN_SECONDS=600": "drainSeconds",
    'ingress.host=""': "ingress.host",
}


class Release:
    def __init__(self, running: ExitStack) -> None:
        self._running = running
        self._folder = Path(running.enter_context(tempfile.TemporaryDirectory()))
        (self._folder / "next_release.py").write_text(NEXT_SETTINGS)
        self.api = running.enter_context(ApiServer(running.enter_context(Etcd())))
        self.database = running.enter_context(Postgres()).new_database()
        self.upstream = running.enter_context(script.ScriptedUpstream())
        redis = running.enter_context(Redis())
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        self.api.create("namespaces", {"metadata": {"name": NAMESPACE, "labels": labels}})
        own = {"DATABASE_URL": self.database, "REDIS_URL": redis.url(), "REINS_SECRET_KEY": "a key " * 10}
        for name, data in ("reins", own), ("provider", {"api-key": script.KEY}):
            self.api.create("secrets", {"metadata": {"name": name}, "stringData": data})

    def helm(self, *arguments: str) -> tuple[bool, str]:
        """Runs Helm, and meanwhile the job that it waits for. Returns whether it succeeded, and what both printed."""
        earlier, log = [job["metadata"]["uid"] for job in self.api.read("jobs").values()], ""

        def new_jobs() -> list[Any]:
            return [job for job in self.api.read("jobs").values() if job["metadata"]["uid"] not in earlier]

        output: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        helm = self._running.enter_context(
            subprocess.Popen(["helm", *arguments], env=self.api.helm_variables, **output)
        )
        self._running.callback(helm.kill)
        until(lambda: helm.poll() is not None or new_jobs())
        for job in new_jobs():
            self.require_admitted(job)
            with self.pod_of(job) as pod:
                self.api.finish_job(job["metadata"]["name"], pod.process.wait(TIMEOUT) == 0)
            log += pod.log
        log += helm.communicate(timeout=TIMEOUT)[0]
        return helm.returncode == 0, log

    def try_upgrade(self, *values: str) -> tuple[bool, str]:
        values = (f"models.hosted.flags.upstream={self.upstream.url}", *values)
        return self.helm("upgrade", "--install", "reins", str(CHART), VALUES, *(f"--set={each}" for each in values))

    def upgrade(self, *values: str) -> str:
        has_succeeded, output = self.try_upgrade(*values)
        assert has_succeeded, output
        return output

    def require_admitted(self, workload: dict[str, Any]) -> None:
        """The namespace's security standard applies only to pods, which no controller makes here."""
        template = workload["spec"]["template"]
        self.api.create("pods", template | {"metadata": template["metadata"] | {"name": "a"}}, dryRun="All")

    def deployments(self) -> dict[str, Any]:
        return self.api.read("deployments")

    def engine_of(self, model: str) -> dict[str, Any]:
        """The first Deployment that serves it."""
        return next(d for d in self.deployments().values() if d["metadata"]["annotations"].get("reins/model") == model)

    def pod_of(self, workload: dict[str, Any]) -> Pod:
        variables = fake.variables() | {"HF_HUB_OFFLINE": "1", "DJANGO_SUPERUSER_PASSWORD": "a password to type"}
        if f":{NEXT_TAG}" in workload["spec"]["template"]["spec"]["containers"][0]["image"]:
            variables["DJANGO_SETTINGS_MODULE"] = "next_release"
            variables["PYTHONPATH"] += f":{self._folder}"
        pod = Pod(self.api, workload, self._folder, variables)
        if (adapters := pod.path("/adapters")).exists():
            (adapters / "support").mkdir()
            (adapters / "support/adapter_config.json").write_text("{}")
            (adapters / "support/adapter_model.safetensors").write_text("any bytes")
        return pod

    def start(self, workload: dict[str, Any]) -> Pod:
        return self._running.enter_context(self.pod_of(workload))


def check_values(release: Release) -> None:
    def helm(*arguments: str) -> subprocess.CompletedProcess[str]:
        return subprocess.run(["helm", *arguments], env=release.api.helm_variables, capture_output=True, text=True)

    for values in VALUES, "--set=image.repository=registry.example.com/reins":
        for result in helm("lint", "--strict", str(CHART), values), helm("template", str(CHART), values):
            assert result.returncode == 0, result.stdout + result.stderr
    for mistake, cause in MISTAKES.items():
        result = helm("template", str(CHART), VALUES, f"--set-json={mistake}")
        assert result.returncode and cause in result.stderr, (mistake, result.stderr)


def check_objects(release: Release) -> None:
    deployments = release.deployments()
    assert len(deployments) == 6, "models whose names differ only in case or punctuation need a Deployment each"
    for deployment in deployments.values():
        release.require_admitted(deployment)
        pod = deployment["spec"]["template"]["spec"]
        [container], strategy = pod["containers"], deployment["spec"]["strategy"]
        variables = {each["name"]: each.get("value") for each in container["env"]}
        delay = container["lifecycle"]["preStop"]["exec"]["command"][1] if "lifecycle" in container else 0
        assert pod["terminationGracePeriodSeconds"] > int(delay) + int(variables["REINS_DRAIN_SECONDS"]) + EXIT_SECONDS
        assert ("REINS_UPSTREAM_KEY" in variables) == (deployment["metadata"]["name"] == "reins-engine-hosted")
        has_gpu = any(name.startswith("nvidia.com/") for name in container["resources"].get("limits", ()))
        assert has_gpu == container["image"].endswith("-cuda") == ("--device=cuda" in container["args"])
        assert has_gpu == (strategy["type"] == "Recreate" or strategy["rollingUpdate"]["maxSurge"] == 0)
    assert deployments["reins-engine-hosted-spare"]["spec"]["replicas"] == 0

    selector = release.api.read("services")["reins"]["spec"]["selector"].items()
    labels = {name: each["spec"]["template"]["metadata"]["labels"] for name, each in deployments.items()}
    assert [name for name in labels if selector <= labels[name].items()] == ["reins-web"]


def check_restarts(release: Release) -> None:
    def restarted_by(*values: str) -> list[str]:
        before = release.deployments()
        release.upgrade(*values)
        after = release.deployments()
        return [name for name in after if after[name]["spec"]["template"] != before[name]["spec"]["template"]]

    # With one replica, a GPU model changes its strategy, which the API server must accept as an update.
    values = f"models.{GPU_MODEL}.flags.max_sequences=8", "models.hosted.replicas=2", "models.qwen/qwen3_8b.replicas=1"
    assert restarted_by(*values) == [release.engine_of(GPU_MODEL)["metadata"]["name"]]
    assert restarted_by(*values, "ingress.host=other.example.com", "web.drainSeconds=600") == ["reins-web"]


def make_first_key(web: Pod, notes: str) -> str:
    create_admin, create_key = map(str.split, re.findall(r"deployment/reins-web -- (.+)", notes))
    web.exec([*create_admin, "--noinput", "--email=admin@example.com"])
    return web.exec(create_key).strip()


def client_of(web: Pod, key: str) -> Client:
    client = Client(None, key, f"http://127.0.0.1:{web.port}/llm")
    client.headers.update(THROUGH_INGRESS)
    return client


def start_engines(release: Release) -> list[Pod]:
    hosted, cpu = (release.start(release.engine_of(model)) for model in ("hosted", CPU_MODEL))
    hosted.wait_for("readiness")
    cpu.wait_for("readiness")
    with psycopg.connect(release.database) as holding:  # An engine's last step of loading waits for this lock.
        holding.execute("LOCK TABLE requests_app_modelrevision IN SHARE MODE")
        gpu = release.start(release.engine_of(GPU_MODEL))
        gpu.wait_for("startup")
        until(lambda: holding.execute("SELECT 1 FROM pg_locks WHERE NOT granted").fetchone())
        assert gpu.passes("liveness") and not gpu.passes("readiness"), "a pod that loads is alive, but not ready"
    gpu.wait_for("readiness")
    return [gpu, hosted, cpu]


def answerer(client: Client, model: str) -> str:
    reply = client.post("/v1/chat/completions", json={"model": model, "messages": HELLO, "max_tokens": 2})
    assert reply.status_code == 200, reply.text
    return reply.json()["model"]


def check_drain(pod: Pod, caller: Client, operator: Client, model: str) -> None:
    """Deletes the pod during a stream. That is endless, so only the abort lets the drain end."""
    with caller.streaming({"model": model, "prompt": "Once"}) as stream:
        operator.grows(stream.id)
        pod.delete()
        until(lambda: not pod.passes("readiness"))
        operator.grows(stream.id, by=20)
        operator.abort(stream.id)
        events = list(stream.events)
    record = operator.record(stream.id)
    assert (record["abort_reason"], record["attempts"]) == ("requested", 1)
    assert text_of(events) == record["choices"][0]["text"]
    pod.wait_until_gone()


def check_serving(release: Release, notes: str) -> list[Pod]:
    """Returns the pods that it leaves running."""
    web, leaving = (release.start(release.deployments()["reins-web"]) for _ in range(2))
    for pod in web, leaving:
        pod.wait_for("startup")
        assert pod.passes("readiness") and pod.passes("liveness"), "a web pod needs no engine"
    client = client_of(web, make_first_key(web, notes))
    assert client.get("/api/audit/").status_code == 200, "the first key must be an admin's"
    assert client.get("/v1/models", headers={"X-Forwarded-Proto": "http"}).status_code == 301
    assert client.get("/v1/models", headers={"Host": f"reins.{NAMESPACE}.svc:8000"}).status_code == 200
    assert client.get("/v1/models", headers={"Host": "other.example.com"}).status_code == 400
    assert client.get("/health").status_code == 503

    gpu, hosted, cpu = start_engines(release)
    release.upstream.answer(lambda body: [*script.deltas("Hi"), *script.end_chat()])
    names = {"default": GPU_MODEL, "support": "support", CPU_MODEL: CPU_MODEL, "hosted": "hosted"}
    assert {name: answerer(client, name) for name in names} == names
    assert release.upstream.bodies[0]["provider"] == {"order": ["first", "second"]}

    check_drain(leaving, client_of(leaving, client.key), client, CPU_MODEL)
    check_drain(gpu, client, client, "default")
    assert answerer(client, "default") == "hosted", "its fallback answers while a model has no engine"

    cpu.process.send_signal(signal.SIGSTOP)
    assert not cpu.passes("liveness") and hosted.passes("readiness"), "a probe is about its own pod"
    cpu.process.send_signal(signal.SIGCONT)
    cpu.wait_for("liveness")
    return [web, hosted, cpu]


def check_migration(release: Release, pods: list[Pod]) -> None:
    before, later = release.deployments(), f"image.tag={NEXT_TAG}"
    has_succeeded, output = release.try_upgrade(later)
    assert not has_succeeded and "Stop every process" in output, output
    assert release.deployments() == before

    release.upgrade(later, "stopped=true")
    assert {each["spec"]["replicas"] for each in release.deployments().values()} == {0}
    for pod in pods:
        pod.delete()
    release.upgrade(later, "stopped=false", "migration.waitSeconds=60")
    for pod in pods:
        pod.wait_until_gone()
    assert release.deployments()["reins-web"]["spec"]["replicas"] == 2
    release.start(release.deployments()["reins-web"]).wait_for("readiness")  # it refuses a schema that is behind

    with psycopg.connect(release.database) as database:
        database.execute("INSERT INTO django_migrations VALUES (DEFAULT, 'requests_app', '9999_later', now())")
    has_succeeded, output = release.helm("rollback", "reins", "1")
    assert not has_succeeded and "migrated by a later release" in output, output


def main() -> None:
    with ExitStack() as running:
        release = Release(running)
        check_values(release)
        print(notes := release.upgrade(), flush=True)
        check_objects(release)
        pods = check_serving(release, notes)
        check_restarts(release)
        check_migration(release, pods)
    print("The chart installs and upgrades, and its pods' commands and probes work.")


if __name__ == "__main__":
    main()
