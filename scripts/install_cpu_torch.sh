#!/bin/sh
# Put a build of PyTorch without CUDA into a virtual environment, if one can be had.
# The usual build for Linux brings some 5 GB of NVIDIA's libraries.
set -eu

python=$1/bin/python
[ "$(uname -s)" = Linux ] || exit 0
! "$python" -m pip show --quiet torch 2>/dev/null || exit 0

# The user's own index comes first, since it may be the only one that they can or may reach.
version=$("$python" -m pip index versions torch 2>/dev/null | grep -oE '[0-9.]+\+cpu' | head -n 1)
if [ -n "$version" ]; then
    exec "$python" -m pip install --quiet --no-deps "torch==$version"
fi
if [ -z "${UV_DEFAULT_INDEX:-}${UV_INDEX_URL:-}" ] &&
    ! "$python" -m pip config list | grep -q '\.index-url=' &&
    UV_HTTP_RETRIES=0 "$1/bin/uv" pip install --quiet --python "$1" --torch-backend cpu --no-deps torch 2>/dev/null; then
    exit 0
fi
echo "No build of PyTorch without CUDA was found, so the usual one will be installed." >&2
