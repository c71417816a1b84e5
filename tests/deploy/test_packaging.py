"""endturn outside the checkout, in an environment with only what it declares."""

import json
import os
import shutil
import subprocess
import sys
import tomllib
import zipfile
from importlib.metadata import version
from pathlib import Path

import httpx
import pytest

from tests.deploy.files import IMAGES
from tests.deploy.programs import listening, run
from tests.support.models import CAT, force
from tests.support.server import ROOT, environment, free_port

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def venv(tmp_path_factory):
    """One for all the tests, since torch is slow to install."""
    folder = tmp_path_factory.mktemp("venv")
    run(sys.executable, "-m", "venv", folder)
    # Our own release of torch is the one that pip is likeliest to have at hand.
    torch = f"torch=={version('torch').partition('+')[0]}"
    run(folder / "bin/pip", "install", "--no-compile", torch, "uv")
    yield folder
    shutil.rmtree(folder)


@pytest.fixture
def shell(venv, tmp_path):
    """Options for a process that has the environment active, without endturn in it."""
    env = environment(PATH=f"{venv / 'bin'}{os.pathsep}{os.environ['PATH']}", PIP_COMPILE="0")
    env.pop("PYTHONPATH", None)
    run(venv / "bin/pip", "uninstall", "--yes", "endturn")
    return {"env": env, "cwd": tmp_path}


@pytest.fixture(scope="module")
def wheel(venv, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run(venv / "bin/pip", "wheel", "--no-deps", "--wheel-dir", folder, ROOT)
    return next(folder.glob("endturn-*.whl"))


def test_wheel_holds_the_files_that_are_not_python(wheel):
    source = ROOT / "server"
    files = [path for path in (source / "endturn").rglob("*") if path.is_file()]
    data = {str(path.relative_to(source)) for path in files if path.suffix not in (".py", ".pyc")}
    with zipfile.ZipFile(wheel) as archive:
        assert {"endturn/model/templates/chatml-tools.jinja"} <= data <= set(archive.namelist())


def test_wheel_installs_and_names_the_missing_extra(wheel, venv, shell, tiny_checkpoint):
    run("pip", "install", wheel, **shell)
    assert "serve" in run(venv / "bin/endturn", "--help", **shell)

    command = [venv / "bin/endturn", "serve", tiny_checkpoint, "--port", "0", "--engine", "vllm"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, **shell)
    [line] = (done.stdout + done.stderr).splitlines()
    assert done.returncode == 2
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    [requirement] = project["optional-dependencies"]["vllm"]
    assert "vllm extra" in line and line.endswith(f"pip install '{requirement}'")


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="this is not a git checkout")
def test_git_url_installs(venv, shell):
    run("pip", "install", f"git+{ROOT.as_uri()}", **shell)
    assert "serve" in run(venv / "bin/endturn", "--help", **shell)


def test_cpu_images_commands_install_and_serve(venv, shell, tiny_checkpoint):
    build(IMAGES["cpu"], venv, shell)
    assert_serves(IMAGES["cpu"], venv, shell, tiny_checkpoint)


def test_gpu_images_commands_install_and_serve(venv, shell, tiny_checkpoint, request):
    """A bare record of vLLM stands in for the base image's, so transformers does the serving."""
    image = IMAGES["gpu"]
    release = image.variables("ARG")["VLLM_VERSION"]
    record = next(venv.glob("lib/*/site-packages")) / f"vllm-{release}.dist-info"
    record.mkdir()
    request.addfinalizer(lambda: shutil.rmtree(record))
    (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: vllm\nVersion: {release}\n")

    build(image, venv, shell)
    assert_serves(image, venv, shell, tiny_checkpoint, "--engine", "transformers")


def build(image, venv, shell):
    """Follow the image's COPY and `pip install` lines."""
    for source, destination in image.copies():
        copy = shutil.copytree if (ROOT / source).is_dir() else shutil.copy
        copy(ROOT / source, shell["cwd"] / destination)
    env = shell["env"] | image.variables("ARG")
    for line in image.all("RUN"):
        if "pip install" in line:
            # --system would make uv look past the environment.
            command = line.replace("--system", f"--python '{venv}'")
            run("sh", "-c", command, env=env, cwd=shell["cwd"])


def assert_serves(image, venv, shell, *arguments):
    port = free_port()
    address = {"ENDTURN_HOST": "127.0.0.1", "ENDTURN_PORT": str(port)}
    options = shell | {"env": shell["env"] | image.variables("ENV") | address}
    program, *entrypoint = json.loads(image.all("ENTRYPOINT")[0])
    check = image.all("HEALTHCHECK")[0].partition("CMD")[2]
    check = json.loads(check.replace(image.all("WORKDIR")[0], str(shell["cwd"])))

    with listening(port, Path(venv, "bin", program), *entrypoint, *arguments, **options) as server:
        body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2, **force(CAT)}
        reply = httpx.post(f"http://127.0.0.1:{port}/v1/chat/completions", json=body, timeout=180)
        assert reply.json()["choices"][0]["message"]["content"].split() == ["cat", "cat"]
        run(*check, **options)
    assert server.returncode == 0
    assert subprocess.run(check, capture_output=True, **options).returncode == 1
