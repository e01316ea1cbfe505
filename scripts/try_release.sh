#!/usr/bin/env bash
# Install the committed tree as users would, in new environments outside the checkout, and use each install.
# Needs uv, Python 3.11 and 3.13, and room for several builds of torch.
set -euo pipefail
root=$(git rev-parse --show-toplevel)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
git clone -q "$root" clone
uv build -q --wheel --out-dir dist clone
wheel=$(echo "$work"/dist/*.whl)
cases=$work/clone/fixtures/cases

try() {
    local name=$1 python=$2
    shift 2
    uv venv -q --python "$python" "$name"
    uv pip install -q --python "$name" "$@"
    local fsdpconv=$name/bin/fsdpconv
    "$fsdpconv" --help > /dev/null
    "$fsdpconv" to-safetensors --help > /dev/null
    "$fsdpconv" to-safetensors clone/fixtures/example/checkpoint-100 "$name-example" \
        --model clone/fixtures/example/base-model --dtype bf16 --max-shard-size 4kb --verify > /dev/null
    "$fsdpconv" to-safetensors "$cases/flat-111-gpt2-tied/ckpt" "$name-flat" \
        --model "$cases/flat-111-gpt2-tied/model" > /dev/null 2>&1
    "$fsdpconv" to-safetensors -- "$cases/dcp-zstd/ckpt" "$name-zstd" > /dev/null 2>&1
    "$fsdpconv" check "$name-example" > /dev/null
    "$fsdpconv" push "$name-example" me/model --dry-run > /dev/null
    "$fsdpconv" to-torch "$name-example" "$name.pt" > /dev/null
    "$name/bin/python" - "$name" <<'PYTHON'
import platform, sys
from importlib.metadata import version
from importlib.resources import files
import fsdpconv, torch

loaded, saved = fsdpconv.load_state_dict(f"{sys.argv[1]}-example"), torch.load(f"{sys.argv[1]}.pt", weights_only=True)
assert loaded and all(torch.equal(tensor, saved[name]) for name, tensor in loaded.items())
assert files("fsdpconv").joinpath("py.typed").is_file()
names = ("torch", "numpy", "typer", "rich", "safetensors", "huggingface_hub", "transformers")
print(f"{sys.argv[1]}: ok on Python {platform.python_version()},", *(f"{name} {version(name)}" for name in names))
PYTHON
    rm -rf "$name"
}

# The floors in pyproject.toml, as exact versions.
sed -nE '/^dependencies/,/^test =/s/.*"([a-z_]+)>=([0-9.]+)".*/\1==\2/p' clone/pyproject.toml > oldest.txt
try wheel-oldest 3.11 "$wheel[transformers,zstd]" --constraint oldest.txt
try git-newest 3.13 "fsdpconv[transformers,zstd] @ git+file://$root"
