#!/usr/bin/env bash
# Set up .venv with the tested versions, and run the tests. Arguments go to pytest: -m "not network" works offline.
set -euo pipefail
cd "$(dirname "$0")/.."
[ -x .venv/bin/pip ] || python3 -m venv .venv
.venv/bin/pip install --quiet --constraint constraints.txt --editable '.[test,lint]'
# Results must open in transformers 4 too. It lies in a folder of its own, with the packages that it pins.
[ -d .venv/transformers-4/transformers ] || .venv/bin/pip install --quiet --no-deps --target .venv/transformers-4 \
    transformers==4.57.6 tokenizers==0.22.2 huggingface_hub==0.36.2
# Many tests start the command as a process.
.venv/bin/python -m compileall -q fsdpconv
.venv/bin/python -m pytest -q -n auto --maxprocesses 4 "$@"
