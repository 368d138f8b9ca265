"""Tests the deployment files without a container engine.

The Compose and Kubernetes files are validated, and their services' commands run as local processes.
"""

import contextlib
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path
from urllib.parse import urlsplit

import httpx2
import kubernetes_validate
import pytest
import redis
import yaml

from synapse_workers import Client
from tests.support.fleet import BIN_DIRECTORY, Fleet, find_free_port, wait_until
from tests.support.programs import find_program_or_skip

REPOSITORY_ROOT = Path(__file__).parents[2]
DEPLOY_DIRECTORY = REPOSITORY_ROOT / "deploy"
SECRETS = {
    name: os.urandom(16).hex() for name in ("REDIS_PASSWORD", "SYNAPSE_API_TOKEN", "SYNAPSE_FLOWER_PASSWORD")
}
POOLS = ("rules", "llm", "solver")


def run_compose_config(*options, env=SECRETS):
    # An empty env file keeps Compose from reading the developer's .env.
    with tempfile.NamedTemporaryFile() as empty_env_file:
        command = [
            find_program_or_skip("docker-compose"),
            "--env-file",
            empty_env_file.name,
            *options,
            "config",
        ]
        env = {"PATH": os.environ["PATH"], **env}
        return subprocess.run(command, cwd=REPOSITORY_ROOT, env=env, capture_output=True, text=True)


def load_compose_services(*options):
    result = run_compose_config(*options)
    assert result.returncode == 0, result.stderr
    return yaml.safe_load(result.stdout)["services"]


def load_kustomization():
    return yaml.safe_load((DEPLOY_DIRECTORY / "kustomization.yaml").read_text())


def load_kubernetes_resources(*kinds):
    documents = [
        document
        for name in load_kustomization()["resources"]
        for document in yaml.safe_load_all((DEPLOY_DIRECTORY / name).read_text())
    ]
    all_resources = [item for document in documents for item in document.get("items", [document])]
    return [resource for resource in all_resources if not kinds or resource["kind"] in kinds]


def list_compose_commands():
    for name, service in load_compose_services().items():
        if not service.get("profiles"):
            command = service["command"]
            yield name, shlex.split(command) if isinstance(command, str) else command, service["environment"]


def list_kubernetes_commands():
    literals_by_config_map = {
        generator["name"]: generator.get("literals")
        for generator in load_kustomization()["configMapGenerator"]
    }
    for workload in load_kubernetes_resources("StatefulSet", "Deployment"):
        (container,) = workload["spec"]["template"]["spec"]["containers"]
        sources = (
            literals_by_config_map[source["configMapRef"]["name"]] for source in container.get("envFrom", [])
        )
        env = dict(literal.split("=", 1) for literals in sources for literal in literals)
        for variable in container["env"]:
            if "value" in variable:
                env[variable["name"]] = expand_env_references(variable["value"], env)
            elif not (secret := variable["valueFrom"]["secretKeyRef"]).get("optional"):
                env[variable["name"]] = SECRETS[secret["key"]]
        yield (
            workload["metadata"]["name"],
            [expand_env_references(word, env) for word in container["args"]],
            env,
        )


def expand_env_references(text, env):
    return re.sub(r"\$\((\w+)\)", lambda reference: env[reference[1]], text)


class LocalDeployment:
    """Runs each service as a local process, changing only ports, Redis's host name and mounted paths."""

    def __init__(self, directory, services):
        shutil.copytree(REPOSITORY_ROOT / "examples", directory, dirs_exist_ok=True)
        self.fleet, self.processes = Fleet(directory, None), {}
        self.ports = {port: str(find_free_port()) for port in ("6379", "8000", "5555")}
        self.services = {name: (command, env) for name, command, env in services}

    def start_service(self, name, *extra_arguments):
        command, env = self.services[name]
        program, *arguments = (self.localize_argument(word) for word in command)
        env = {variable: self.localize_argument(value) for variable, value in env.items()}
        path = f"{BIN_DIRECTORY}{os.pathsep}{os.environ['PATH']}"
        self.processes[name] = self.fleet.start_command(
            *arguments, *extra_arguments, program=shutil.which(program, path=path), PATH=path, **env
        )

    def localize_argument(self, text):
        text = text.replace("/etc/redis/redis.conf", str(self.fleet.directory / "redis.conf"))
        text = text.replace("@redis:6379", f"@127.0.0.1:{self.ports['6379']}")
        return re.sub(r"(^|--port )(8000|5555)\b", lambda match: match[1] + self.ports[match[2]], text)

    def connect_redis(self, password):
        return redis.Redis("127.0.0.1", int(self.ports["6379"]), password=password, decode_responses=True)

    def send_request(self, method, port, path, **options):
        return httpx2.request(
            method, f"http://127.0.0.1:{self.ports[port]}{path}", timeout=60, trust_env=False, **options
        )

    def call_api(self, method, path, host="api:8000", **options):
        headers = {"Authorization": f"Bearer {SECRETS['SYNAPSE_API_TOKEN']}", "Host": host}
        return self.send_request(method, "8000", path, headers=headers, **options)

    def wait_until(self, condition):
        def check_condition():
            assert not [name for name, process in self.processes.items() if process.poll() is not None]
            with contextlib.suppress(httpx2.TransportError, redis.ConnectionError):
                return condition()

        return wait_until(check_condition, 120)


@pytest.fixture
def deployment(request, tmp_path):
    """Yield a `LocalDeployment` in which Redis and the API are running, but no worker."""
    find_program_or_skip("redis-server")
    deployment = LocalDeployment(tmp_path, request.param())
    settings = (DEPLOY_DIRECTORY / "redis.conf").read_text()
    (tmp_path / "redis.conf").write_text(settings.replace("dir /data", f"dir {tmp_path}"))
    try:
        deployment.start_service("redis", "--port", deployment.ports["6379"], "--bind", "127.0.0.1")
        deployment.wait_until(deployment.connect_redis(SECRETS["REDIS_PASSWORD"]).ping)
        deployment.start_service("api")
        deployment.wait_until(lambda: deployment.send_request("GET", "8000", "/healthz").is_success)
        yield deployment
    finally:
        deployment.fleet.stop()


@pytest.mark.parametrize("deployment", [list_compose_commands, list_kubernetes_commands], indirect=True)
def test_service_commands_form_working_fleet(deployment):
    assert set(deployment.services) == {"redis", "api", "beat", "flower", *POOLS}
    for name in ("beat", "flower", *POOLS):
        deployment.start_service(name)
    program = {"language": "smtlib", "source": "(declare-const x Int) (assert (= (+ x 3) 10))"}
    ticket = {"order_id": "A-100", "ticket": "The mug is cracked, I want a refund."}
    solve_run_id, triage_run_id = (
        deployment.call_api("POST", f"/api/workflows/{name}/runs", json=payload).json()["run_id"]
        for name, payload in (("verified_solve", program), ("triage", ticket))
    )

    def list_completed_workflows():
        runs = deployment.call_api("GET", "/api/runs").json()["runs"]
        assert not [run for run in runs if run["status"] == "failed"]
        return {run["workflow"] for run in runs if run["status"] == "completed"}

    deployment.wait_until(lambda: list_completed_workflows() == {"canary", "triage", "verified_solve"})
    assert deployment.call_api("GET", f"/api/runs/{solve_run_id}").json()["steps"][0]["output"]["values"] == {
        "x": 7
    }
    assert deployment.call_api("GET", f"/api/runs/{triage_run_id}").json()["output"]["action"] == "refunded"

    login = ("synapse", SECRETS["SYNAPSE_FLOWER_PASSWORD"])
    workers = "/api/workers?refresh=1"
    deployment.wait_until(
        lambda: len(deployment.send_request("GET", "5555", workers, auth=login).json()) == 3
    )
    assert deployment.send_request("GET", "5555", workers).status_code == 401
    assert deployment.send_request("GET", "8000", "/api/runs").status_code == 401
    with pytest.raises(redis.AuthenticationError):
        deployment.connect_redis(None).ping()
    settings = deployment.connect_redis(SECRETS["REDIS_PASSWORD"]).config_get(
        "appendonly", "maxmemory-policy"
    )
    assert settings == {"appendonly": "yes", "maxmemory-policy": "noeviction"}


@pytest.mark.parametrize("deployment", [list_kubernetes_commands], indirect=True)
def test_each_pool_scales_on_its_own_queue_depth(deployment):
    program = {"language": "smtlib", "source": "(assert true)"}
    deployment.call_api("POST", "/api/workflows/verified_solve/runs", json=program)
    for _ in range(2):
        deployment.call_api(
            "POST", "/api/workflows/triage/runs", json={"order_id": "A-100", "ticket": "Hello"}
        )
    depths = {}
    for scaler in load_kubernetes_resources("ScaledObject"):
        (trigger,) = scaler["spec"]["triggers"]
        url = urlsplit(trigger["metadata"]["url"])
        assert url.netloc == f"api.{load_kustomization()['namespace']}.svc:8000"
        lines = deployment.call_api("GET", url.path, host=url.netloc).text.splitlines()
        samples = dict(line.rsplit(" ", 1) for line in lines)
        depths[scaler["spec"]["scaleTargetRef"]["name"]] = float(
            samples[trigger["metadata"]["valueLocation"]]
        )
    assert depths == {"rules": 0, "llm": 2, "solver": 1}


def test_manifests_match_kubernetes_schemas():
    native = [
        resource
        for resource in load_kubernetes_resources()
        if not resource["apiVersion"].startswith("keda.sh/")
    ]
    assert len(native) > len(POOLS)
    for resource in native:
        kubernetes_validate.validate(resource, "1.33", strict=True)


def build_sentinel_manifests(directory):
    shutil.copytree(DEPLOY_DIRECTORY, directory)
    base = directory / "kustomization.yaml"
    base.write_text(base.read_text().replace("# components:", "components:"))
    # Some kubectl builds first request the cluster's version, so point them at a bound port that refuses.
    with socket.socket() as refusing_socket:
        refusing_socket.bind(("127.0.0.1", 0))
        offline_flags = [
            f"--kubeconfig={os.devnull}",
            f"--server=http://127.0.0.1:{refusing_socket.getsockname()[1]}",
        ]
        result = subprocess.run(
            [find_program_or_skip("kubectl"), *offline_flags, "kustomize", directory],
            capture_output=True,
            text=True,
        )
    assert result.returncode == 0, result.stderr
    return [
        manifest
        for manifest in yaml.safe_load_all(result.stdout)
        if not manifest["apiVersion"].startswith("keda.sh/")
    ]


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux has 127.0.0.2 by default.")
def test_sentinel_manifests_are_valid_and_pods_find_primary_after_failover(tmp_path):
    """Each pod's two containers run as local processes, on a loopback address that replaces its DNS name."""
    manifests = build_sentinel_manifests(tmp_path / "deploy")
    for resource in manifests:
        kubernetes_validate.validate(resource, "1.33", strict=True)
    pods = {
        resource["metadata"]["name"]: resource["spec"]["template"]["spec"]
        for resource in manifests
        if "template" in resource.get("spec", {})
    }
    containers, ports = pods.pop("redis")["containers"], {"6379": find_free_port(), "26379": find_free_port()}
    files = next(
        resource["data"]
        for resource in manifests
        if resource["kind"] == "ConfigMap" and "start.sh" in resource["data"]
    )
    fleet, password = Fleet(tmp_path, None), SECRETS["REDIS_PASSWORD"]

    def resolve_environment(container, pod=""):
        env = {}
        for variable in container["env"]:
            injected_value = pod if "fieldRef" in variable.get("valueFrom", {}) else password
            text = expand_env_references(variable["value"], env) if "value" in variable else injected_value
            text = re.sub(r"redis-(\d)\.redis", lambda name: f"127.0.0.{int(name[1]) + 1}", text)
            env[variable["name"]] = text.replace(":26379", f":{ports['26379']}")
        return env

    def start_container(pod_index, kind):
        data = tmp_path / f"pod{pod_index}"
        for name, text in files.items():
            if not (data / name).exists():
                fleet.write_file(f"{data.name}/{name}", text.replace("dir /data", f"dir {data}"))
        (container,) = (candidate for candidate in containers if candidate["name"] == kind)
        env = resolve_environment(container, f"redis-{pod_index}")
        env |= {"DATA": str(data), "REDIS_PORT": str(ports["6379"]), "SENTINEL_PORT": str(ports["26379"])}
        shell, script, *arguments = container["args"]
        arguments += ["--bind", env["SELF"], *["--repl-diskless-sync-delay", "0"] * (kind == "redis")]
        return fleet.start_command(
            script.replace("/etc/redis", str(data)), *arguments, program=shutil.which(shell), **env
        )

    def query_redis(pod_index, port, *arguments):
        with contextlib.suppress(redis.RedisError):
            client = redis.Redis(
                f"127.0.0.{pod_index + 1}", ports[port], password=password, protocol=2, retry=None
            )
            return client.execute_command(*arguments)
        return []

    (url,) = {resolve_environment(pod["containers"][0])["SYNAPSE_REDIS_URL"] for pod in pods.values()}
    try:
        first_pod_processes = [start_container(0, "redis"), start_container(0, "sentinel")]
        for pod_index, kind in ((1, "redis"), (1, "sentinel"), (2, "sentinel")):
            start_container(pod_index, kind)
        wait_until(
            lambda: all(
                len(query_redis(index, "26379", "SENTINEL", "SENTINELS", "synapse")) == 2
                for index in range(3)
            )
        )
        wait_until(lambda: b"connected" in query_redis(1, "6379", "ROLE"))
        # The last replica joins just before the primary dies, so no Sentinel has discovered it yet.
        start_container(2, "redis")
        wait_until(lambda: b"connected" in query_redis(2, "6379", "ROLE"))
        workflow, client = (
            fleet.create_workflow('routes = ["a -> complete"]\nroles.a.rules = [{}]'),
            Client(url),
        )
        accepted = [client.submit(workflow)]
        for process in first_pod_processes:
            process.kill()
        accepted.append(client.submit(workflow))
        for kind in ("redis", "sentinel"):
            start_container(0, kind)
        assert wait_until(lambda: query_redis(0, "6379", "ROLE"))[0] == b"slave"
        assert {run.run_id for run in client.runs()} == set(accepted)
    finally:
        fleet.stop()


def test_compose_publishes_only_api_and_flower_on_loopback():
    services = load_compose_services("--profile", "ollama")
    published = {name: str(service["ports"]) for name, service in services.items() if "ports" in service}
    assert set(published) == {"api", "flower"}
    assert all("127.0.0.1" in ports for ports in published.values())
    assert services["ollama"]["profiles"] == ["ollama"]


@pytest.mark.parametrize("missing", SECRETS)
def test_compose_refuses_to_start_without_a_secret(missing):
    result = run_compose_config(env={name: value for name, value in SECRETS.items() if name != missing})
    assert result.returncode != 0 and missing in result.stderr


def test_image_copies_every_build_input():
    lines = [line.split() for line in (DEPLOY_DIRECTORY / "Dockerfile").read_text().splitlines()]
    copied = {
        source for line in lines if line[:1] == ["COPY"] and "--from" not in line[1] for source in line[1:-1]
    }
    project = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text())
    packages = project["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
    assert copied >= {"pyproject.toml", project["project"]["readme"], *packages}
    assert all((REPOSITORY_ROOT / source).exists() for source in copied)
    assert copied == set(re.findall(r"^!(.+)", (REPOSITORY_ROOT / ".dockerignore").read_text(), re.MULTILINE))
