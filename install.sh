#!/usr/bin/env bash
# Install this checkout into .venv, or into $VENV. The argument names extras, as in: ./install.sh test,lint
# With no GPU it installs the CPU build of torch 2.13.0, or of 2.16.0 from Python 3.15 on. With one, it installs the
# newest torch, and tries it.
# PYTHON names the interpreter, TORCH another release of torch, and TORCH_INDEX the index to take torch from.
set -euo pipefail
cd "$(dirname "$0")"
python=${PYTHON:-python3}
venv=${VENV:-.venv}

fail() {
    printf '%s\n' "$@" >&2
    exit 1
}

# Runs a command, and shows its output only if it fails.
quietly() {
    local output
    output=$("$@" 2>&1) || fail "$output" "" "This failed: $*"
}

python_from() { "$python" -c "import sys; sys.exit(sys.version_info < (3, $1))" 2>/dev/null; }

pip() { "$venv/bin/python" -m pip --disable-pip-version-check --no-input --quiet "$@"; }

version=$("$python" --version 2>&1) || version="not found"
python_from 11 ||
    fail "gradhooks needs Python 3.11 or later, and $python is $version." \
        "Name another, as in: PYTHON=python3.12 ./install.sh"
quietly "$python" -m venv "$venv"
quietly pip install "pip>=25" # Debian 12's rejects packages in PyTorch's index

gpu=false
if nvidia-smi -L >/dev/null 2>&1; then gpu=true; fi

if pip show torch >/dev/null 2>&1; then
    [ -z "${TORCH:-}${TORCH_INDEX:-}" ] || echo "Keeping the torch that $venv has. Delete $venv to get another."
elif [ -n "${TORCH_INDEX:-}" ]; then
    echo "Installing torch from $TORCH_INDEX."
    quietly pip install "torch${TORCH:+==$TORCH}" --index-url "$TORCH_INDEX"
elif $gpu || [ "$(uname)" != Linux ]; then
    echo "Installing torch."
    quietly pip install "torch${TORCH:+==$TORCH}"
else
    # On Linux, plain `torch` is the CUDA build, several gigabytes that a machine with no GPU cannot use.
    echo "No GPU found: installing the CPU build of torch."
    if python_from 15; then release=2.16.0; else release=2.13.0; fi
    cpu_torch="torch==${TORCH:-$release}+cpu"
    pip install "$cpu_torch" >/dev/null 2>&1 ||
        quietly pip install "$cpu_torch" --index-url https://download.pytorch.org/whl/cpu
fi
echo "Installing gradhooks into $venv."
quietly pip install --editable ".${1:+[$1]}"
pip show ray >/dev/null 2>&1 || echo "Ray is left out on $version, so start jobs with: gradhooks run --launcher torchrun"

# It takes a kernel to tell: torch.cuda.is_available() is also true of a GPU that the build has no code for.
try_gpu='
import sys, torch
try:
    (torch.ones(1, device="cuda") + 1).item()
except Exception as error:
    sys.exit(f"torch {torch.__version__} says: {error}")
print(f"torch {torch.__version__} runs on {torch.cuda.get_device_name()}.")'
if $gpu && [ -n "${CUDA_VISIBLE_DEVICES-all}" ] && ! "$venv/bin/python" -W ignore -c "$try_gpu"; then
    fail "" "gradhooks is installed, but its torch cannot use this machine's GPU." \
        "Update the driver, or take a build for the CUDA version that nvidia-smi shows. For CUDA 12.6 and up:" \
        "    rm -r $(printf %q "$venv") && TORCH_INDEX=https://download.pytorch.org/whl/cu126 ./install.sh${1:+ $1}"
fi
