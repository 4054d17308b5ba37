"""Kubernetes' real API server on loopback, and a stand-in for the kubelet that runs a pod as a plain process.

A temporary folder stands in for a pod's volumes, and a free loopback port for its address. The checkout stands in for
the image, with the Dockerfile's variables and entry point. There is no scheduler, no controller and no network.
"""

import base64
import json
import os
import re
import secrets
import shlex
import ssl
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Self

import httpx
from run_container_steps import CHECKOUT, instructions

from benchmarks.services import TIMEOUT, Service, free_port, program, until

NAMESPACE = "llm"
POD_ADDRESS = "10.244.1.7"  # what the kubelet sends as the Host of a probe
_GROUPS = {"deployments": "apis/apps/v1", "jobs": "apis/batch/v1"}
_ENTRYPOINT = next(json.loads(text) for name, text in instructions() if name == "ENTRYPOINT")
_VARIABLES = dict(word.split("=", 1) for name, text in instructions() if name == "ENV" for word in shlex.split(text))


class _Server(Service):
    def __init__(self) -> None:
        super().__init__()
        self._account = {}  # The checkout, which has the programs, may be closed to other users.

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()


class Etcd(_Server):
    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    def _command(self) -> list[str]:
        clients = f"--listen-client-urls={self.url}", f"--advertise-client-urls={self.url}"
        return ["etcd", *clients, f"--listen-peer-urls=http://127.0.0.1:{free_port()}", "--unsafe-no-fsync"]

    def _answers(self) -> bool:
        with suppress(httpx.TransportError):
            return httpx.get(f"{self.url}/health", trust_env=False).is_success
        return False


class ApiServer(_Server):
    def __init__(self, etcd: Etcd) -> None:
        super().__init__()
        self._etcd, self._url, self._token = etcd, f"https://127.0.0.1:{self.port}", secrets.token_hex()
        subject = ["-subj", "/CN=kubernetes", "-addext", "subjectAltName=IP:127.0.0.1"]
        certify = [program("openssl"), "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-keyout", "key", "-out", "crt"]
        subprocess.run([*certify, *subject], cwd=self.folder, check=True, capture_output=True)
        (self.folder / "tokens").write_text(f"{self._token},admin,admin,system:masters\n")
        config = {
            "clusters": [{"name": "own", "cluster": {"server": self._url, "certificate-authority": "crt"}}],
            "users": [{"name": "own", "user": {"token": self._token}}],
            "contexts": [{"name": "own", "context": {"cluster": "own", "user": "own", "namespace": NAMESPACE}}],
            "current-context": "own",
        }
        (self.folder / "config").touch(0o600)
        (self.folder / "config").write_text(json.dumps(config))
        # No other variable is passed on, so Helm cannot find a real cluster.
        self.helm_variables = {
            "PATH": os.environ["PATH"],
            "HOME": str(self.folder),
            "KUBECONFIG": str(self.folder / "config"),
        }
        self.http = httpx.Client(
            base_url=self._url,
            headers={"Authorization": f"Bearer {self._token}"},
            verify=ssl.create_default_context(cafile=self.folder / "crt"),
            timeout=TIMEOUT,
            trust_env=False,
        )

    def create(self, kind: str, body: dict[str, Any], **query: str) -> None:
        reply = self.http.post(self._path(kind), json=body, params=query)
        assert reply.is_success, reply.text

    def read(self, kind: str) -> dict[str, Any]:
        return {each["metadata"]["name"]: each for each in self.http.get(self._path(kind)).json()["items"]}

    def finish_job(self, name: str, has_succeeded: bool) -> None:
        now = datetime.now(UTC).isoformat()
        kinds = ("SuccessCriteriaMet", "Complete") if has_succeeded else ("FailureTarget", "Failed")
        status = {"startTime": now, "conditions": [{"type": kind, "status": "True"} for kind in kinds]}
        status |= {"succeeded": 1, "completionTime": now} if has_succeeded else {"failed": 1}
        merge = {"Content-Type": "application/merge-patch+json"}
        reply = self.http.patch(f"{self._path('jobs')}/{name}/status", json={"status": status}, headers=merge)
        assert reply.is_success, reply.text

    def _path(self, kind: str) -> str:
        within = "" if kind == "namespaces" else f"namespaces/{NAMESPACE}/"
        return f"/{_GROUPS.get(kind, 'api/v1')}/{within}{kind}"

    def _command(self) -> list[str]:
        return [
            "kube-apiserver",
            f"--etcd-servers={self._etcd.url}",
            *("--bind-address=127.0.0.1", "--advertise-address=127.0.0.1", f"--secure-port={self.port}"),
            *("--tls-cert-file=crt", "--tls-private-key-file=key", "--token-auth-file=tokens"),
            *("--service-account-key-file=key", "--service-account-signing-key-file=key"),
            f"--service-account-issuer={self._url}",
            *("--service-cluster-ip-range=10.96.0.0/24", "--endpoint-reconciler-type=none"),
            "--disable-admission-plugins=ServiceAccount,RuntimeClass",  # these need objects that a cluster has
        ]

    def _answers(self) -> bool:
        with suppress(httpx.TransportError):
            return self.http.get("/readyz").is_success
        return False


class Pod:
    def __init__(self, api: ApiServer, workload: dict[str, Any], folder: Path, variables: dict[str, str]) -> None:
        """`workload` is a Deployment or a Job. `variables` are added to those of the image."""
        self.spec = workload["spec"]["template"]["spec"]
        [self.container] = self.spec["containers"]
        self.port, self._root = free_port(), Path(tempfile.mkdtemp(dir=folder))
        self._mounts = [each["mountPath"] for each in self.container["volumeMounts"]]
        for mount in self._mounts:
            self.path(mount).mkdir(parents=True, exist_ok=True)
        assert not self.spec["enableServiceLinks"], "the variables of Services are not simulated"
        own = {each["name"]: _value_of(each, api) for each in self.container["env"]}
        self._variables = {name: self._localize(value) for name, value in (_VARIABLES | own).items()} | variables
        self._variables |= {"PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin", "LANG": "C.UTF-8"}
        self._variables["PYTHONPATH"] = f"{variables['PYTHONPATH']}:{CHECKOUT}:{CHECKOUT}/platform"
        self._arguments = [self._localize(_expand(word, self._variables)) for word in self.container["args"]]

    def __enter__(self) -> Self:
        with (self._root / "log").open("w") as log:
            command = [*_ENTRYPOINT, *self._arguments]
            self.process = subprocess.Popen(
                command, cwd=self.path("/data"), env=self._variables, stdout=log, stderr=log
            )
        return self

    def __exit__(self, kind: Any, *error: Any) -> None:
        self.process.kill()
        self.process.wait()
        if kind:
            print(f"--- {shlex.join(self._arguments)}\n{self.log}", file=sys.stderr)

    @property
    def log(self) -> str:
        return (self._root / "log").read_text()

    def path(self, inside: str) -> Path:
        return Path(f"{self._root}{inside}")

    def exec(self, command: Sequence[str]) -> str:
        return subprocess.check_output(command, cwd=self.path("/data"), env=self._variables, text=True)

    def passes(self, probe: str) -> bool:
        """Unlike the kubelet, it takes a redirect for a failure, since that says nothing about health."""
        probe_spec = self.container[f"{probe}Probe"]
        [declared] = [each for each in self.container["ports"] if each["name"] == probe_spec["httpGet"]["port"]]
        assert declared["containerPort"] == 8000
        url, headers = f"http://127.0.0.1:{self.port}{probe_spec['httpGet']['path']}", {"Host": f"{POD_ADDRESS}:8000"}
        with suppress(httpx.TransportError):
            reply = httpx.get(url, headers=headers, timeout=probe_spec["timeoutSeconds"], verify=False, trust_env=False)
            return reply.status_code == 200
        return False

    def wait_for(self, probe: str) -> None:
        until(lambda: self.passes(probe) or self.process.poll() is not None)
        assert self.process.poll() is None, self.log

    def delete(self) -> None:
        if hook := self.container.get("lifecycle", {}).get("preStop"):
            self.exec(hook["exec"]["command"])
        self.process.terminate()

    def wait_until_gone(self) -> None:
        assert self.process.wait(self.spec["terminationGracePeriodSeconds"]) == 0, self.log
        assert "Traceback" not in self.log, self.log

    def _localize(self, text: str) -> str:
        text = re.sub(rf"(^|=)(?=({'|'.join(self._mounts)})(/|$))", rf"\g<1>{self._root}", text)
        return re.sub(r"port=8000$", f"port={self.port}", text).replace("host=0.0.0.0", "host=127.0.0.1")


def _value_of(variable: dict[str, Any], api: ApiServer) -> str:
    if source := variable.get("valueFrom", {}).get("secretKeyRef"):
        return base64.b64decode(api.read("secrets")[source["name"]]["data"][source["key"]]).decode()
    return variable.get("value", "")


def _expand(text: str, variables: dict[str, str]) -> str:
    """Kubernetes' rule for arguments."""
    return re.sub(r"\$\$|\$\((\w+)\)", lambda found: variables.get(found[1], found[0]) if found[1] else "$", text)
