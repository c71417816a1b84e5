#!/bin/sh
# Print a Python of this version for `uv venv --python`, from conda-forge if none is installed.
set -eu

root=$(cd "$(dirname "$0")/.." && pwd)
prefix=$root/.venv-python$1

"$root/.venv/bin/uv" python find --system "$1" 2>/dev/null && exit
if TOOLS_PREFIX=$prefix "$root/scripts/install_tools.sh" "python=$1" >&2; then
    echo "$prefix/bin/python"
else
    echo "$1" # uv then downloads that version itself.
fi
