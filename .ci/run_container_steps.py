"""Runs the steps of the Dockerfile and of compose.yaml as plain processes. .ci/check_containers calls it.

Its arguments are the command for Docker Compose, which validates the compose files and resolves their variables.

A temporary folder stands in for the image's file system, and free loopback ports for the containers' addresses. When
run as root, it builds as one ordinary user and serves as another, so the install is read-only, as it is in the image.
The base images are not used, `apt-get` is only simulated, and the CUDA build of torch is not installed.
"""

import http.client
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from graphlib import TopologicalSorter
from pathlib import Path
from typing import Any

from benchmarks.services import free_port, program, until

CHECKOUT = Path(__file__).resolve().parents[1]
MANUAL = (CHECKOUT / "docs/operating/deploying.md").read_text()
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NOBODY = 65534
PORTS = {name: free_port() for name in ("web", "postgres", "redis")}
# How this machine reaches package indexes and models. No other variable is passed on.
NETWORK = {n: v for n, v in os.environ.items() if re.search("^PIP_|^HF_HUB_|^SSL_|_CA_BUNDLE$|_PROXY$", n.upper())}


class Image:
    """A folder, a user and an environment in which commands run. `build` applies the Dockerfile's steps to them."""

    def __init__(self, root: Path) -> None:
        self.root, self.folder, self.user = root, root, NOBODY
        self.environment = NETWORK | {"PATH": f"{root}/bin:/usr/bin:/bin", "HOME": str(root), "LANG": "C.UTF-8"}
        self.commands: dict[str, list[str]] = {}  # ENTRYPOINT, CMD and HEALTHCHECK
        (root / "bin").mkdir(parents=True)
        (root / "bin/python").symlink_to("/usr/bin/python3")
        root.chmod(0o755)
        give(root, NOBODY)

    def localize(self, text: str) -> str:
        text = re.sub(r"(?<![\w.])/(opt/reins|source|data)\b", lambda found: f"{self.root}{found[0]}", text)
        text = re.sub(r"@(postgres|redis):\d+", lambda found: f"@127.0.0.1:{PORTS[found[1]]}", text)
        return re.sub(r"(^|:)8000\b", rf"\g<1>{PORTS['web']}", text).replace("0.0.0.0", "127.0.0.1")

    def start(self, command: list[str], variables: dict[str, str], **options: Any) -> subprocess.Popen[str]:
        account = {"user": self.user, "group": self.user, "extra_groups": []} if os.geteuid() == 0 else {}
        environment = self.environment | variables
        return subprocess.Popen(command, cwd=self.folder, env=environment, text=True, **account, **options)

    def run(self, command: list[str], variables: dict[str, str]) -> str:
        process = self.start(command, variables, stdout=subprocess.PIPE)
        output = process.communicate()[0]
        assert process.returncode == 0, (command, output)
        return output

    def is_healthy(self, command: list[str], variables: dict[str, str]) -> bool:
        return self.start(command, variables, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL).wait() == 0

    def build(self) -> None:
        for instruction, text in instructions():
            print(instruction, text, flush=True)
            text = self.localize(text)
            if instruction in ("ARG", "ENV"):
                pairs = (word.split("=", 1) for word in shlex.split(text) if "=" in word)
                self.environment |= {name: value.replace("$PATH", self.environment["PATH"]) for name, value in pairs}
            elif instruction == "WORKDIR":
                self.run(["mkdir", "-p", text], {})
                self.folder = Path(text)
            elif instruction == "COPY":
                self._copy(*text.split())
            elif instruction == "RUN":
                self._run_step(text)
            elif instruction == "USER":
                self.user = int(text)
                assert self.user != 0
            elif instruction in ("ENTRYPOINT", "CMD", "HEALTHCHECK"):
                self.commands[instruction] = [self.localize(word) for word in json.loads(text[text.index("[") :])]
            else:
                assert instruction in ("FROM", "VOLUME", "EXPOSE"), f"{instruction} is not simulated"

    def _copy(self, *paths: str) -> None:
        *sources, target = paths
        for source in sources:
            assert f"!{source}" in (CHECKOUT / ".dockerignore").read_text().split(), f".dockerignore hides {source}"
            if (CHECKOUT / source).is_dir():
                bytecode = shutil.ignore_patterns("__pycache__")
                shutil.copytree(CHECKOUT / source, self.folder / target, ignore=bytecode, dirs_exist_ok=True)
            else:
                shutil.copy(CHECKOUT / source, self.folder / target)

    def _run_step(self, step: str) -> None:
        if found := re.search(r"apt-get install ([^&]+)", step):
            subprocess.check_output(["apt-get", "install", "--simulate", *found[1].split()])
        elif found := re.fullmatch(r"useradd --uid (\d+) --home-dir (\S+) --create-home \w+", step):
            Path(found[2]).mkdir()
            give(Path(found[2]), int(found[1]))
        else:
            self.run(["sh", "-c", step], {})


def instructions() -> Iterator[list[str]]:
    for line in (CHECKOUT / "Dockerfile").read_text().replace("\\\n", " ").splitlines():
        if line and not line.startswith("#"):
            yield line.split(maxsplit=1)


def give(path: Path, user: int) -> None:
    if os.geteuid() == 0:
        os.chown(path, user, user)


def read_services(compose: list[str], folder: Path) -> dict[str, Any]:
    for name in ("compose.yaml", "compose.gpu.yaml"):
        shutil.copy(CHECKOUT / name, folder)
    config = ["config", "--format=json"]
    (folder / ".env").touch()
    refused = subprocess.run([*compose, *config], cwd=folder, capture_output=True, text=True)
    assert refused.returncode, "the compose file must have no default passwords"
    assert "set it in .env" in refused.stderr, refused.stderr

    subprocess.run(re.search(r"^.*> \.env\)$", MANUAL, re.MULTILINE)[0], shell=True, cwd=folder, check=True)
    with (folder / ".env").open("a") as variables:
        variables.write(f"MODEL={MODEL}\nREINS_DRAIN_SECONDS=600\n")
    with_gpu = subprocess.check_output([*compose, "-f", "compose.yaml", "-f", "compose.gpu.yaml", *config], cwd=folder)
    assert json.loads(with_gpu)["services"]["engine"]["build"]["args"] == {"TORCH": "cuda"}
    return json.loads(subprocess.check_output([*compose, *config], cwd=folder))["services"]


def start_service(image: Image, name: str, service: dict[str, Any]) -> subprocess.Popen[str]:
    """Starts a service. Its `variables` and `check` are then what this machine needs to run its health check."""
    variables = service["variables"] = {key: image.localize(value) for key, value in service["environment"].items()}
    command, port = [image.localize(word) for word in service.get("command") or []], str(PORTS.get(name))
    if name == "postgres":  # this is what the official image does with its variables
        data, variables["PGPORT"] = f"{image.folder}/postgres", port
        initdb = f'{program("initdb")} --no-sync --auth=scram-sha-256 --username="$POSTGRES_USER" -D {data}'
        create = f'echo "CREATE DATABASE $POSTGRES_USER" | {program("postgres")} --single -D {data} postgres'
        image.run(["bash", "-ec", f'{initdb} --pwfile=<(echo "$POSTGRES_PASSWORD"); {create}'], variables)
        service["check"] = service["healthcheck"]["test"][1:]
        return image.start([program("postgres"), "-D", data, "-h", "127.0.0.1", "-k", ""], variables)
    if name == "redis":
        client, *arguments = service["healthcheck"]["test"][1:]
        service["check"] = [client, "-p", port, *arguments]
        return image.start([*command, "--bind", "127.0.0.1", "--port", port, "--loglevel", "warning"], variables)
    return image.start([*image.commands["ENTRYPOINT"], *command], variables)


def check_compose(image: Image, services: dict[str, Any], running: ExitStack) -> None:
    needs = {name: service.get("depends_on", {}) for name, service in services.items()}
    order, processes = list(TopologicalSorter(needs).static_order()), {}
    for name in order:
        for other, need in needs[name].items():
            if need["condition"] == "service_healthy":
                until(lambda service=services[other]: image.is_healthy(service["check"], service["variables"]))
            elif need["condition"] == "service_completed_successfully":
                assert processes[other].wait() == 0
        own_image = image if "build" in services[name] else Image(image.root / name)
        processes[name] = running.enter_context(start_service(own_image, name, services[name]))
        running.callback(processes[name].terminate)
    until(lambda: image.is_healthy(image.commands["HEALTHCHECK"], {}))

    create_admin, create_key = map(str.split, re.findall(r"^docker compose exec web ([^#\n]+)", MANUAL, re.MULTILINE))
    variables = services["web"]["variables"]
    image.run([*create_admin, "--noinput", "--email=admin@example.com"], variables)
    key = image.run(create_key, variables).strip()
    while call("/health", key).status != 200:  # downloading and compiling may take minutes
        assert processes["engine"].poll() is None, "the engine has stopped"
        with suppress(subprocess.TimeoutExpired):
            processes["engine"].wait(1)
    assert call("/api/audit/", key).status == 200, "the first key must be an admin's"

    stream = call("/v1/completions", key, prompt="Once", max_tokens=100, ignore_eos=True, stream=True)
    for name in reversed(order):
        processes[name].terminate()
        assert processes[name].wait() == 0, name
    assert b'"finish_reason":"length"' in stream.read().replace(b" ", b""), "stopping must let an open stream finish"
    assert not image.is_healthy(image.commands["HEALTHCHECK"], {})


def check_default_command(image: Image, running: ExitStack) -> None:
    """It runs offline, which shows that the volume has kept the model."""
    command = [*image.commands["ENTRYPOINT"], *image.commands["CMD"], "--model", MODEL]
    server = running.enter_context(image.start(command, {"HF_HUB_OFFLINE": "1"}, stdout=subprocess.PIPE))
    running.callback(server.terminate)
    assert any(" curl " in line for line in server.stdout), "it stopped before it was ready"
    assert image.is_healthy(image.commands["HEALTHCHECK"], {})
    credentials = Path(image.localize(re.search(r"cat (/data/\S+)", MANUAL)[1])).read_text()
    assert call("/v1/completions", re.search("KEY=(.+)", credentials)[1], prompt="Once").status == 200
    assert any(Path(image.environment["NUMBA_CACHE_DIR"]).rglob("*.nbi")), "the volume must keep the compiled kernels"
    server.terminate()
    assert server.wait() == 0


def call(path: str, key: str, **body: Any) -> http.client.HTTPResponse:
    connection = http.client.HTTPConnection("127.0.0.1", PORTS["web"], timeout=300)
    data = json.dumps(body) if body else None
    connection.request("POST" if body else "GET", path, data, {"Authorization": f"Bearer {key}"})
    return connection.getresponse()


def main() -> None:
    with tempfile.TemporaryDirectory() as project, tempfile.TemporaryDirectory() as root, ExitStack() as running:
        services = read_services(sys.argv[1:], Path(project))
        image = Image(Path(root))
        image.build()
        check_compose(image, services, running)
        check_default_command(image, running)
    print("The steps of the Dockerfile and of compose.yaml work.")


if __name__ == "__main__":
    main()
