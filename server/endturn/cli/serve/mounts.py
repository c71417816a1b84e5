"""A mistake that swapping vLLM's image for ours would otherwise hide."""

from collections.abc import Mapping
from pathlib import Path

import psutil


def unused_cache_mounts(environ: Mapping[str, str]) -> list[str]:
    """vLLM's image runs as root, so its users mount the cache where our user does not look."""
    if Path.home() == Path("/root") or "HF_HOME" in environ:
        return []
    return [
        f"{mount.mountpoint} is mounted, but the cache is in {Path.home() / '.cache'}. "
        "Mount it there, or build the image with --target as-root."
        for mount in psutil.disk_partitions(all=True)
        if mount.mountpoint.startswith("/root/.cache")
    ]
