"""endturn outside the checkout, in an environment with only what it declares."""

import os
import shutil
import subprocess
import sys
import tomllib
import zipfile
from importlib.metadata import version

import pytest

from tests.deploy.programs import run
from tests.support.server import ROOT, environment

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
