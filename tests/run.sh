#!/usr/bin/env bash
# Installs the package into a virtual environment and runs the tests. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
venv=${VENV:-.venv}
"${PYTHON:-python3}" -m venv "$venv"
# Only the modules in use get bytecode, on first import: the tests start many processes.
unset PYTHONDONTWRITEBYTECODE
"$venv/bin/pip" install --quiet --no-compile --editable ".[${EXTRAS:-test}]"
"$venv/bin/pytest" --numprocesses=2 --dist=worksteal -rs "$@"
