#!/usr/bin/env bash
# Installs the package into a virtual environment, and runs the first tier of tests.
# Arguments go to pytest. .ci/slow runs the second tier.
set -euo pipefail
cd "$(dirname "$0")/.."
venv=${VENV:-.venv}
"${PYTHON:-python3}" -m venv "$venv"
# Only the modules in use get bytecode, on first import: the tests start many processes.
unset PYTHONDONTWRITEBYTECODE
"$venv/bin/pip" install --quiet --no-compile --editable ".[${EXTRAS:-test}]"
# Most of the time is compiling, so LLVM does not optimise. With every core busy, splitting a
# program to compile its parts at once only adds work.
export XLA_FLAGS="--xla_cpu_parallel_codegen_split_count=1 --xla_backend_optimization_level=0 \
--xla_llvm_disable_expensive_passes=true"
"$venv/bin/pytest" --numprocesses=2 --dist=worksteal -rs -m "not slow" "$@"
