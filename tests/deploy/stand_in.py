"""Stand-ins for the two base images, for a machine that has no Docker engine to pull them.

Each is conda-forge's Python with this machine's C library and a few of its programs. The packages
take gigabytes, so they stay outside the image as hard links to uv's cache, and are mounted.
"""

import hashlib
import os
import re
import shutil
import ssl
import sys
from pathlib import Path

import pytest

from tests.deploy.files import IMAGES
from tests.deploy.programs import run
from tests.support.server import ROOT

FOLDER = ROOT / ".stand-ins"
PLUGIN = ROOT / "tests/vllm_without_gpu"
# A stand-in has the real base's name, so it is kept in a store that no other build reads.
BUILDAH = ("buildah", "--root", FOLDER / "storage", "--runroot", FOLDER / "run")

PYTHON = "3.14"
SITE_PACKAGES = f"usr/local/lib/python{PYTHON}/site-packages"
PROGRAMS = ("sh", "chmod", "install", "lscpu", "uname", "useradd")
# What a manylinux wheel may expect of the system.
LIBRARIES = ("m", "mvec", "dl", "pthread", "rt", "util", "resolv", "gcc_s", "stdc++", "z")
CERTIFICATES = "/etc/ssl/certs/ca-certificates.crt"
VARIABLES = {
    "PATH": "/usr/local/bin:/bin",
    "SSL_CERT_FILE": CERTIFICATES,
    "PIP_CERT": CERTIFICATES,
    # Modules are compiled as they are first imported, and the next run finds them compiled.
    "PIP_COMPILE": "0",
    "PYTHONPYCACHEPREFIX": "/opt/bytecode",
}
VLLM = IMAGES["gpu"].variables("ARG")["VLLM_VERSION"]
# Python's own image has no torch. This one does, or each build would download all of CUDA.
PACKAGES = {"gpu": (f"vllm=={VLLM}", "uv", PLUGIN), "cpu": ("torch",)}
VLLMS_USER = (
    "useradd --no-log-init --uid 2000 --gid 0 --home-dir /home/vllm vllm"
    " && install -d -o 2000 -g 0 /home/vllm /home/vllm/.cache && install -d /vllm-workspace"
)


def mounts(name):
    """Return the options that every build and container on this stand-in needs."""
    packages, bytecode = FOLDER / name / "packages", FOLDER / name / "bytecode"
    return [f"--volume={packages}:/opt/packages:ro", f"--volume={bytecode}:/opt/bytecode"]


def prepare(name):
    """Make the stand-in for one image's base, unless an earlier run has made the same one."""
    folder, base = FOLDER / name, IMAGES[name].base
    sources = [Path(__file__)]
    if PLUGIN in PACKAGES[name]:
        sources += sorted([*PLUGIN.glob("*.*"), *PLUGIN.glob("*/*.py")])
    recipe = hashlib.sha256(b"".join([base.encode(), *map(Path.read_bytes, sources)]))
    done = folder / f"{recipe.hexdigest()}.done"
    if done.exists():
        return

    python, root, packages = _install_python(), folder / "root", folder / "packages"
    for stale in folder.glob("*.done"):
        stale.unlink()
    for stale in root, packages:
        shutil.rmtree(stale, ignore_errors=True)
    (folder / "bytecode").mkdir(parents=True, exist_ok=True)
    (folder / "bytecode").chmod(0o777)
    uv = [Path(sys.executable).with_name("uv"), "pip", "install", "--python", python / "bin/python"]
    run(*uv, "--target", packages, "--refresh-package", "vllm-without-gpu", *PACKAGES[name])

    _add_system(root)
    _add_python(root, python, packages)
    _commit(root, base, VLLMS_USER if name == "gpu" else "install -d /home")
    shutil.rmtree(root)
    done.touch()


def _install_python():
    prefix = FOLDER / f"python{PYTHON}"
    if not (prefix / "bin/pip").exists():
        conda = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
        if conda is None:
            pytest.skip("a stand-in base needs micromamba, mamba or conda on PATH")
        channel = ["--override-channels", "--channel", "conda-forge"]
        run(conda, "create", "--yes", "--prefix", prefix, *channel, f"python={PYTHON}", "pip")
    return prefix


def _add_system(root):
    def copy(source, destination):
        target = root / Path(destination).relative_to("/")
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, target)

    path = f"{os.environ['PATH']}:/usr/sbin"
    programs = {name: shutil.which(name, path=path) for name in PROGRAMS}
    for name, program in programs.items():
        copy(program, f"/bin/{name}")
    libraries = set(map(Path, re.findall(r"(/\S+) \(0x", run("ldd", *programs.values()))))
    [libc] = [library for library in libraries if library.name == "libc.so.6"]
    libraries.update(*(libc.parent.glob(f"lib{name}.so.?") for name in LIBRARIES))
    for library in libraries:
        copy(library, library)

    copy(ssl.get_default_verify_paths().cafile, CERTIFICATES)
    (root / "etc/passwd").write_text("root:x:0:0::/root:/bin/sh\n")
    (root / "etc/group").write_text("root:x:0:\n")
    (root / "tmp").mkdir()


def _add_python(root, python, packages):
    shutil.copytree(python, root / "usr/local", symlinks=True, copy_function=os.link)
    # conda's script names the interpreter by its path outside the image.
    pip = root / "usr/local/bin/pip"
    pip.unlink()
    pip.write_text('#!/bin/sh\nexec python3 -m pip "$@"\n')
    pip.chmod(0o755)
    for uv in packages.glob("bin/uv"):
        os.link(uv, pip.with_name("uv"))

    for entry in packages.iterdir():
        target = root / SITE_PACKAGES / entry.name
        if target.exists() or entry.name in ("bin", ".lock"):
            continue
        if entry.suffix == ".dist-info":
            # uv does not count a link as an installed package.
            shutil.copytree(entry, target, copy_function=os.link)
        else:
            target.symlink_to(f"/opt/packages/{entry.name}")


def _commit(root, tag, setup):
    container = run(*BUILDAH, "from", "scratch").strip()
    try:
        run(*BUILDAH, "copy", container, root, "/")
        settings = [f"--env={name}={value}" for name, value in VARIABLES.items()]
        run(*BUILDAH, "config", *settings, container)
        shell = ["run", "--isolation=chroot", container, "--", "sh", "-c"]
        run(*BUILDAH, *shell, f"chmod 1777 /tmp && {setup}")
        run(*BUILDAH, "commit", "--format=docker", container, f"docker.io/{tag}")
    finally:
        run(*BUILDAH, "rm", container)
