#!/bin/sh
# Install the outside programs that tests use from conda-forge, into .tools/ or $TOOLS_PREFIX.
set -eu

if [ $# -eq 0 ]; then
    echo "Usage: $0 PACKAGE..." >&2
    exit 2
fi

prefix=${TOOLS_PREFIX:-$(cd "$(dirname "$0")/.." && pwd)/.tools}
# Asking the solver takes seconds even when there is nothing to do, so keep a list.
installed=$prefix/installed.txt

for package; do
    shift
    grep -qsxF -- "$package" "$installed" || set -- "$@" "$package"
done
[ $# -gt 0 ] || exit 0

if ! conda=$(command -v micromamba || command -v mamba || command -v conda); then
    echo "Installing $* needs micromamba, mamba or conda on PATH." >&2
    exit 1
fi

action=create
[ ! -d "$prefix/conda-meta" ] || action=install
"$conda" "$action" --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge "$@"
printf '%s\n' "$@" >>"$installed"
