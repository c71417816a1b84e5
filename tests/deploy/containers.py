"""Building and running the images: with Docker on the real bases, or with buildah on stand-ins."""

import json
import shutil
import subprocess
import uuid
from contextlib import contextmanager, suppress

import psutil
import pytest

from tests.deploy import stand_in
from tests.deploy.files import IMAGES
from tests.deploy.programs import run
from tests.deploy.stand_in import BUILDAH, PLUGIN
from tests.support.server import ROOT


def choose_builder():
    if _succeeds("docker", "info"):
        return Docker
    if shutil.which("buildah"):
        return Buildah
    pytest.fail("The images need a Docker engine that answers, or buildah on PATH.", pytrace=False)


def _succeeds(program, *arguments):
    found = shutil.which(program)
    return bool(found) and subprocess.run([found, *arguments], capture_output=True).returncode == 0


class Builder:
    """Builds and runs one of the two images. Leaving its block removes the images that it built."""

    def __init__(self, name):
        self.name = name
        self.base = IMAGES[name].base
        self._tags = []

    def build(self, *options, file=None, context=ROOT):
        tag = f"localhost/endturn-test-{self.name}:{uuid.uuid4().hex[:8]}"
        file = file or IMAGES[self.name].path
        run(*self._build, "--file", file, "--tag", tag, *options, context, timeout=3600)
        self._tags.append(tag)
        return tag

    def derive(self, base, instructions, context):
        file = context / "Dockerfile"
        file.write_text(f"FROM {base}\n{instructions}\n")
        return self.build(file=file, context=context)

    def output(self, tag, *command):
        """Run a command in a new container, in place of the entry point."""
        with self.container(tag) as container:
            return run(*container.command(*command))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for tag in reversed(self._tags):
            run(*self._program, "rmi", tag)


class Docker(Builder):
    _program = ("docker",)
    _build = ("docker", "build")

    def __init__(self, name, scratch):
        super().__init__(name)
        self.has_gpu = name == "gpu" and _succeeds("nvidia-smi", "-L")
        self.options = []
        if name == "gpu" and not self.has_gpu:
            shutil.copytree(PLUGIN, scratch / "plugin")
            install = "COPY plugin /tmp/plugin\nRUN uv pip install --system /tmp/plugin"
            self.options = [f"--build-arg=BASE_IMAGE={self.derive(self.base, install, scratch)}"]

    def config(self, tag):
        return json.loads(run("docker", "image", "inspect", tag))[0]["Config"]

    @contextmanager
    def container(self, tag, *options, port=None):
        options = [*options, "--init", "--shm-size=8g", *["--gpus=all"] * self.has_gpu]
        options += [f"--publish=127.0.0.1:{port}:8000"] if port else []
        container = DockerContainer(tag, options)
        try:
            yield container
        finally:
            subprocess.run(["docker", "rm", "--force", "--volumes", container.id], check=False)


class DockerContainer:
    def __init__(self, tag, options):
        self.id = f"endturn-test-{uuid.uuid4().hex[:8]}"
        self._tag, self._run = tag, ["docker", "run", "--name", self.id, *options]

    def command(self, program, *arguments):
        return [*self._run, "--entrypoint", program, self._tag, *arguments]

    def entry_point(self, *arguments):
        return [*self._run, self._tag, *arguments]

    def beside_server(self, *command):
        return ["docker", "exec", self.id, *command]

    def send_sigterm(self, _process):
        run("docker", "kill", "--signal", "TERM", self.id)


class Buildah(Builder):
    """A chroot needs no engine, but it shares the host's network and processes."""

    _program = BUILDAH
    has_gpu = False

    def __init__(self, name, _scratch):
        super().__init__(name)
        stand_in.prepare(name)
        self.options = []
        self._chroot = ["--isolation=chroot", *stand_in.mounts(name)]
        # The OCI format has no place for a health check.
        self._build = (*BUILDAH, "build", *self._chroot, "--pull-never", "--format=docker")

    def config(self, tag):
        return json.loads(run(*BUILDAH, "inspect", "--type=image", tag))["Docker"]["config"]

    @contextmanager
    def container(self, tag, *options, port=None):
        options = [*options, *self._chroot]
        options += ["--env=ENDTURN_HOST=127.0.0.1", f"--env=ENDTURN_PORT={port}"] if port else []
        name = run(*BUILDAH, "from", "--pull-never", tag).strip()
        try:
            yield BuildahContainer(name, options, self.config(tag)["Entrypoint"])
        finally:
            run(*BUILDAH, "rm", name)


class BuildahContainer:
    def __init__(self, name, options, entry_point):
        self._run, self._entry_point = [*BUILDAH, "run", *options, name, "--"], entry_point

    def command(self, *command):
        return [*self._run, *command]

    beside_server = command

    def entry_point(self, *arguments):
        return self.command(*self._entry_point, *arguments)

    def send_sigterm(self, process):
        # buildah answers a signal of its own by killing the command, so it goes to the server.
        for child in psutil.Process(process.pid).children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                if child.name() == self._entry_point[0]:
                    return child.terminate()
        raise AssertionError("the server is not running")
