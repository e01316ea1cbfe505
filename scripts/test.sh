#!/usr/bin/env bash
# Set up .venv with the tested versions, and run the tests. Arguments go to pytest: -m "not network" works offline.
set -euo pipefail
cd "$(dirname "$0")/.."
[ -x .venv/bin/pip ] || python3 -m venv .venv
.venv/bin/pip install --quiet --constraint constraints.txt --editable '.[test,lint]'
# Many tests start the command as a process.
.venv/bin/python -m compileall -q fsdpconv
.venv/bin/python -m pytest -q -n auto --maxprocesses 4 "$@"
