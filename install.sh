#!/usr/bin/env bash
# Install this checkout into .venv, or into $VENV. The argument names extras, as in: ./install.sh test,lint
# With no GPU it installs the CPU build of torch 2.13.0, or of the release that $TORCH names, as in TORCH=2.16.0.
set -euo pipefail
cd "$(dirname "$0")"
venv=${VENV:-.venv}
"${PYTHON:-python3}" -m venv "$venv"
pip=("$venv/bin/python" -m pip --disable-pip-version-check --quiet)

# On Linux, plain `torch` is the CUDA build, several gigabytes that a machine with no GPU cannot use.
if [ "$(uname)" = Linux ] && ! nvidia-smi -L >/dev/null 2>&1 && ! "${pip[@]}" show torch 2>/dev/null; then
    echo "No GPU found: installing the CPU build of torch."
    cpu_torch="torch==${TORCH:-2.13.0}+cpu"
    "${pip[@]}" install "$cpu_torch" 2>/dev/null ||
        "${pip[@]}" install "$cpu_torch" --index-url https://download.pytorch.org/whl/cpu
fi
echo "Installing gradhooks into $venv."
"${pip[@]}" install --editable ".${1:+[$1]}"
