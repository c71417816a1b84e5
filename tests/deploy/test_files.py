"""The deployment files agree with the server and with each other."""

import argparse
import re

import kubernetes_validate
import pytest

from endturn.cli.config.flags import add_serve_flags
from endturn.http.middleware import PROBES
from endturn.http.settings import MIB, Limits, ServerSettings
from tests.deploy.files import DOCKER, IMAGES, MANIFESTS, Dockerfile, load
from tests.support.server import ROOT

DEFAULTS = ServerSettings()
SECONDS_TO_CLOSE = 10
COMPOSE = load(DOCKER / "compose.yaml")["services"]
POD = load(DOCKER / "kubernetes/statefulset.yaml")["spec"]["template"]["spec"]
[CONTAINER] = POD["containers"]


@pytest.mark.parametrize("version", ["1.30", "1.37"])
@pytest.mark.parametrize("path", MANIFESTS, ids=lambda path: path.name)
def test_manifest_follows_the_kubernetes_schema(path, version):
    manifest = load(path)
    assert kubernetes_validate.validate(manifest, version, strict=True) == version
    manifest["spec"]["misspelt"] = 1
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(manifest, version, strict=True)


def test_grace_periods_let_the_server_drain_and_close():
    needed = DEFAULTS.shutdown_timeout + SECONDS_TO_CLOSE
    delay = CONTAINER["lifecycle"]["preStop"]["sleep"]["seconds"]
    assert POD["terminationGracePeriodSeconds"] == delay + needed
    assert {COMPOSE[name]["stop_grace_period"] for name in IMAGES} == {f"{needed}s"}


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
def test_compose_keeps_the_images_cache(name):
    assert COMPOSE[name]["volumes"] == [f"cache:{IMAGES[name].all('VOLUME')[0]}"]


@pytest.mark.parametrize("name", IMAGES)
def test_build_context_holds_what_the_image_copies(name):
    allowed = re.findall(r"^!(.*)$", (ROOT / ".dockerignore").read_text(), re.MULTILINE)
    assert {source for source, _ in IMAGES[name].copies()} == set(allowed)


def test_nginx_takes_the_bodies_that_the_server_does():
    sizes = re.findall(r"client_max_body_size (\d+)m;", (DOCKER / "nginx.conf").read_text())
    assert [int(size) * MIB for size in sizes] == [Limits().max_body_bytes, Limits().max_file_bytes]


def test_pods_that_share_a_service_store_nothing():
    assert "--no-store" in CONTAINER["args"]


def test_every_flag_and_variable_exists():
    parser = argparse.ArgumentParser()
    add_serve_flags(parser)
    flags = set(parser._option_string_actions)
    variables = {"ENDTURN_" + flag[2:].upper().replace("-", "_") for flag in flags}

    configs = [*MANIFESTS, DOCKER / "compose.yaml", DOCKER / "nginx.conf"]
    # These also hold the flags of other programs.
    others = [DOCKER / "healthcheck.py", ROOT / "docs/guides/deployment.md"]
    others += [image.path for image in IMAGES.values()]

    def used(pattern, paths):
        return {name for path in paths for name in re.findall(pattern, path.read_text())}

    assert {"--model"} <= used(r"--[a-z][a-z-]+", configs) <= flags
    assert {"ENDTURN_API_KEY"} <= used(r"ENDTURN_[A-Z_]+", configs + others) <= variables
