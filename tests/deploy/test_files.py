"""The deployment files agree with the server and with each other."""

import argparse
import copy
import re

import kubernetes_validate
import pytest

from endturn.cli.config.flags import add_serve_flags
from endturn.http.middleware import PROBES
from endturn.http.settings import MIB, Limits, ServerSettings
from tests.deploy.files import DOCKER, IMAGES, MANIFESTS, Dockerfile, load, load_objects
from tests.support.server import ROOT, endturn

DEFAULTS = ServerSettings()
SECONDS_TO_CLOSE = 10
COMPOSE = load(DOCKER / "compose.yaml")["services"]
SERVERS = [name + suffix for name in IMAGES for suffix in ("", "-1", "-2")]
OBJECTS = load_objects()
POD = OBJECTS["StatefulSet/endturn"]["spec"]["template"]["spec"]
[CONTAINER] = POD["containers"]


@pytest.mark.parametrize("version", ["1.30", "1.37"])
@pytest.mark.parametrize("name", OBJECTS)
def test_manifest_follows_the_kubernetes_schema(name, version):
    manifest = copy.deepcopy(OBJECTS[name])
    assert kubernetes_validate.validate(manifest, version, strict=True) == version
    manifest.get("spec", manifest)["misspelt"] = 1
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(manifest, version, strict=True)


def test_grace_periods_let_the_server_drain_and_close():
    needed = DEFAULTS.shutdown_timeout + SECONDS_TO_CLOSE
    delay = CONTAINER["lifecycle"]["preStop"]["sleep"]["seconds"]
    assert POD["terminationGracePeriodSeconds"] == delay + needed
    assert {COMPOSE[name]["stop_grace_period"] for name in SERVERS} == {f"{needed}s"}


def test_probes_need_no_key_and_only_readiness_fails_while_draining():
    paths = [CONTAINER[f"{kind}Probe"]["httpGet"]["path"] for kind in ("startup", "liveness")]
    readiness = CONTAINER["readinessProbe"]["httpGet"]["path"]
    assert (paths, readiness) == (["/health", "/health"], "/ready")
    assert {*paths, readiness} <= set(PROBES)


def test_pod_fits_the_image():
    image = IMAGES["gpu"]
    assert image.all("USER") == ["{runAsUser}:{runAsGroup}".format(**POD["securityContext"])]
    assert CONTAINER["ports"][0]["containerPort"] == int(image.variables("ENV")["ENDTURN_PORT"])
    assert image.all("VOLUME")[0] in [mount["mountPath"] for mount in CONTAINER["volumeMounts"]]


def test_gpu_images_resolve_relative_paths_where_vllms_image_does():
    for image in IMAGES["gpu"], Dockerfile(ROOT / "Dockerfile", "as-root"):
        assert image.all("WORKDIR")[-1] == "/vllm-workspace"
        assert image.all("ENTRYPOINT") == ['["endturn", "serve"]']


def test_root_image_keeps_vllms_user_and_outranks_no_config_file():
    image = Dockerfile(ROOT / "Dockerfile", "as-root")
    assert not image.all("USER") + image.all("HEALTHCHECK") + image.all("VOLUME")
    assert {"HOME", "ENDTURN_HOST", "ENDTURN_PORT"}.isdisjoint(image.variables("ENV"))
    assert image.variables("ENV")["ENDTURN_DEFAULT_HOST"] == "0.0.0.0"


@pytest.mark.parametrize("name", IMAGES)
def test_compose_keeps_the_images_cache_and_the_servers_state(name):
    image, state = IMAGES[name], COMPOSE[name]["environment"]["ENDTURN_STATE_DIR"]
    assert COMPOSE[name]["volumes"] == [f"cache:{image.all('VOLUME')[0]}", f"state:{state}"]
    assert any(f"install -d -o 2000 -g 0 -m 770 {state}" in line for line in image.all("RUN"))


@pytest.mark.parametrize("name", IMAGES)
def test_build_context_holds_what_the_image_copies(name):
    allowed = re.findall(r"^!(.*)$", (ROOT / ".dockerignore").read_text(), re.MULTILINE)
    assert {source for source, _ in IMAGES[name].copies()} == set(allowed)


def test_nginx_takes_the_bodies_that_the_server_does():
    sizes = re.findall(r"client_max_body_size (\d+)m;", (DOCKER / "nginx.conf").read_text())
    assert [int(size) * MIB for size in sizes] == [Limits().max_body_bytes, Limits().max_file_bytes]


def replica_lines(text):
    return re.findall(r"^server (.*);", text.replace(" resolve", ""), re.MULTILINE)


def test_router_names_every_replica_of_compose_and_of_kubernetes():
    lines = replica_lines((DOCKER / "replicas.conf").read_text())
    assert replica_lines(load(DOCKER / "compose.yaml")["configs"]["replicas"]["content"]) == lines
    hosts = sorted({line.partition(":8000 ")[0] for line in lines})
    for name in IMAGES:
        aliases = [COMPOSE[f"{name}-{n}"]["networks"]["default"]["aliases"] for n in (1, 2)]
        assert aliases == [["endturn", host] for host in hosts]
    count = OBJECTS["StatefulSet/endturn"]["spec"]["replicas"]
    assert [OBJECTS[f"Service/{host}"]["spec"]["selector"] for host in hosts] == [
        {"statefulset.kubernetes.io/pod-name": f"endturn-{number}"} for number in range(count)
    ]


def test_clients_of_the_cluster_reach_the_router():
    router = OBJECTS["Deployment/endturn-router"]["spec"]["template"]
    assert OBJECTS["Service/endturn"]["spec"]["selector"] == router["metadata"]["labels"]
    [port] = router["spec"]["containers"][0]["ports"]
    assert f"listen {port['containerPort']};" in (DOCKER / "nginx.conf").read_text()


def test_guide_creates_every_secret_that_the_manifests_require():
    text = "".join(path.read_text() for path in MANIFESTS)
    required = set(re.findall(r"name: endturn\n +key: (\S+)\n(?! +optional)", text))
    guide = (ROOT / "docs/guides/deployment.md").read_text()
    assert {"store"} < required <= set(re.findall(r"--from-literal=([\w-]+)=", guide))


def test_pod_starts_with_its_config_and_a_shared_store(tmp_path):
    [(name, text)] = OBJECTS["Secret/endturn-config"]["stringData"].items()
    (tmp_path / name).write_text(text)
    [mount] = [mount for mount in CONTAINER["volumeMounts"] if mount["name"] == "config"]
    assert "subPath" not in mount
    arguments = [word.replace(mount["mountPath"], str(tmp_path)) for word in CONTAINER["args"]]
    secrets = {"api-key": "a-key-for-the-pod", "store": "postgresql://endturn:a@database/endturn"}
    env = {v["name"]: secrets.get(v["valueFrom"]["secretKeyRef"]["key"]) for v in CONTAINER["env"]}
    done = endturn("serve", *arguments, "--dry-run", env=env)
    assert (done.returncode, "@database/endturn" in done.stdout) == (0, True), done.stderr


def test_every_flag_and_variable_exists():
    parser = argparse.ArgumentParser()
    add_serve_flags(parser)
    flags = set(parser._option_string_actions)
    variables = {"ENDTURN_" + flag[2:].upper().replace("-", "_") for flag in flags}

    configs = [*MANIFESTS, DOCKER / "compose.yaml", DOCKER / "nginx.conf"]
    # These also hold the flags of other programs.
    others = [DOCKER / "healthcheck.py", *(ROOT / "docs/guides").glob("*.md")]
    others += [image.path for image in IMAGES.values()]

    def used(pattern, paths):
        return {name for path in paths for name in re.findall(pattern, path.read_text())}

    assert {"--config"} <= used(r"--[a-z][a-z-]+", configs) <= flags
    assert {"ENDTURN_API_KEY"} <= used(r"ENDTURN_[A-Z_]+", configs + others) <= variables
