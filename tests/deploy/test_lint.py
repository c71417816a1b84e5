import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.deploy.files import DOCKER, IMAGES
from tests.deploy.programs import run
from tests.support.server import environment
from tests.support.tools import find_tool

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", IMAGES)
def test_dockerfile_passes_the_linter(name):
    # The slow checks would fetch the base image's metadata.
    options = ["--slow-checks", "off", "--fail-level", "info", "--format", "json"]
    options += ["--ignore", "tally/prefer-package-cache-mounts"]
    report = run(Path(sys.executable).with_name("tally"), "lint", *options, IMAGES[name].path)
    assert json.loads(report)["files_scanned"] == 1


def compose_config(*profiles):
    files = ["--file", DOCKER / "compose.yaml", "--env-file", "/dev/null"]
    chosen = [f"--profile={profile}" for profile in profiles]
    return [find_tool("docker-compose"), *files, *chosen, "config", "--format", "json"]


@pytest.mark.parametrize("name", IMAGES)
def test_compose_resolves_a_server_with_its_monitoring(name):
    config = run(*compose_config(name, "monitoring"), env=environment(ENDTURN_API_KEY="secret"))
    services = json.loads(config)["services"]

    assert set(services) == {name, "prometheus", "grafana"}
    build = services[name]["build"]
    assert Path(build["context"], build["dockerfile"]) == IMAGES[name].path
    assert services[name]["environment"]["ENDTURN_API_KEY"] == "secret"
    for service in services.values():
        assert {port["host_ip"] for port in service["ports"]} == {"127.0.0.1"}
        for volume in service["volumes"]:
            assert volume["type"] == "volume" or Path(volume["source"]).is_file()


@pytest.mark.parametrize("password", [None, "p@ss/word"])
@pytest.mark.parametrize("name", IMAGES)
def test_compose_resolves_replicas_that_only_the_router_exposes(name, password):
    env = environment(ENDTURN_API_KEY="secret", POSTGRES_PASSWORD=password)
    services = json.loads(run(*compose_config(f"{name}-replicas"), env=env))["services"]

    assert set(services) == {f"{name}-1", f"{name}-2", "postgres", "router"}
    ports = [(key, port["host_ip"]) for key in services for port in services[key].get("ports", ())]
    assert ports == [("router", "127.0.0.1")]
    assert services["postgres"]["environment"]["POSTGRES_PASSWORD"] == password
    assert [volume["type"] for volume in services["postgres"]["volumes"]] == ["volume"]
    for number in 1, 2:
        variables = services[f"{name}-{number}"]["environment"]
        assert variables["PGPASSWORD"] == (password or "")
        assert "ENDTURN_STORE" in variables and "ENDTURN_STATE_DIR" not in variables


@pytest.mark.parametrize("variables", [{}, {"ENDTURN_API_KEY": ""}])
def test_compose_asks_for_a_key(variables):
    env = environment(**variables)
    done = subprocess.run(compose_config("cpu"), env=env, capture_output=True, text=True)
    assert done.returncode != 0
    assert "choose a key" in done.stderr
