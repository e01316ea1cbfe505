#!/usr/bin/env bash
# Set up .venv with the tested versions, and run the tests. Arguments go to pytest: -m "not network" works offline.
set -euo pipefail
cd "$(dirname "$0")/.."
[ -x .venv/bin/pip ] || python3 -m venv .venv
.venv/bin/pip install --quiet --constraint constraints.txt --editable '.[test,lint]'
# Results must open in transformers 4 too. It lies in a folder of its own, with the packages that it pins.
[ -d .venv/transformers-4/transformers ] || .venv/bin/pip install --quiet --no-deps --target .venv/transformers-4 \
    transformers==4.57.6 tokenizers==0.22.2 huggingface_hub==0.36.2
# The trainers that save what to-dcp reads, and load what it writes. Megatron's wheel is for 3.12, but runs on 3.11 too.
trainers=(.venv/bin/pip install --quiet --no-deps --upgrade --target .venv/trainers)
if [ ! -d .venv/trainers/megatron ]; then
    "${trainers[@]}" einops hjson msgpack py-cpuinfo torchtitan==0.4.0 spmd_types==0.3.1 torch_remat==0.2.2 \
        attn-gym==0.0.17 torch_checkpointing==0.1.1
    DS_ACCELERATOR=cpu PYTHONPATH=.venv/trainers "${trainers[@]}" --no-build-isolation deepspeed==0.20.3
    "${trainers[@]}" --python-version 3.12 --ignore-requires-python --only-binary=:all: megatron-core==0.19.2
fi
# Many tests start the command as a process.
.venv/bin/python -m compileall -q fsdpconv
.venv/bin/python -m pytest -q -n auto --maxprocesses 4 "$@"
