"""Real routers: nginx with the committed config, and vllm-router for comparison."""

import grp
import pwd
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.deploy.files import DOCKER
from tests.deploy.programs import listening, rewrite
from tests.support.server import ROOT, free_port
from tests.support.tools import find_tool


@contextmanager
def nginx_command(config, replicas):
    """Yield the command that runs nginx on these texts of nginx.conf and replicas.conf."""
    program = find_tool("nginx")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        folder.chmod(0o755)  # Its workers write large bodies here, and are not root.
        (folder / "nginx.conf").write_text(config)
        (folder / "replicas.conf").write_text(replicas)
        (folder / "var/tmp/nginx").mkdir(parents=True)  # conda-forge's build expects it.
        # Started by root, it would look for a group called nobody, which Debian lacks.
        group = grp.getgrgid(pwd.getpwnam("nobody").pw_gid).gr_name
        directives = f"daemon off; pid nginx.pid; user nobody {group};"
        yield program, "-p", folder, "-c", folder / "nginx.conf", "-e", "stderr", "-g", directives


@contextmanager
def nginx(urls, config_changes=None, replica_changes=None):
    """Yield the URL of the router in front of these two replicas."""
    port = free_port()
    config = {"listen 8080": f"listen 127.0.0.1:{port}", **(config_changes or {})}
    replicas = {f"replica-{n}:8000": url.removeprefix("http://") for n, url in enumerate(urls, 1)}
    texts = (
        rewrite(DOCKER / "nginx.conf", config),
        rewrite(DOCKER / "replicas.conf", replicas | (replica_changes or {})),
    )
    with nginx_command(*texts) as command, listening(port, *command):
        yield f"http://127.0.0.1:{port}"


@contextmanager
def vllm_router(urls, *flags):
    """Yield the URL of vllm-router, with its cache-aware policy, which ours is compared with."""
    program, port = ROOT / ".venv-router/bin/vllm-router", free_port()
    if not program.exists():
        pytest.skip("make test-slow installs vllm-router")
    flags += ("--host=127.0.0.1", f"--port={port}", "--policy=cache_aware", "--log-level=error")
    flags += ("--prometheus-host=127.0.0.1", f"--prometheus-port={free_port()}")
    with listening(port, program, *flags, "--worker-urls", *urls):
        yield f"http://127.0.0.1:{port}"
