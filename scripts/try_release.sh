#!/usr/bin/env bash
# Install the committed tree as users would, in new environments outside the checkout, and use each install.
# Needs uv, Python 3.11 and 3.13, a C compiler, and room for two builds of torch.
set -euo pipefail
root=$(git rev-parse --show-toplevel)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
git clone -q "$root" clone
uv build -q --out-dir dist clone  # The wheel is built from the source archive, which must have all that it needs.
wheel=$(echo "$work"/dist/*.whl)
echo "$(basename "$wheel"): $(wc -c < "$wheel") bytes"
cases=$work/clone/fixtures/cases

try() {
    local name=$1 python=$2 kernels=$3
    shift 3
    uv venv -q --python "$python" "$name"
    uv pip install -q --python "$name" "$@"
    local fsdpconv=$name/bin/fsdpconv
    "$fsdpconv" --version | grep -q "$kernels kernels"
    "$fsdpconv" --help > /dev/null
    "$fsdpconv" to-safetensors --help > /dev/null
    "$fsdpconv" to-safetensors clone/fixtures/example/checkpoint-100 "$name-example" \
        --model clone/fixtures/example/base-model --dtype bf16 --max-shard-size 4kb --verify > /dev/null
    "$fsdpconv" to-safetensors "$cases/flat-111-gpt2-tied/ckpt" "$name-flat" \
        --model "$cases/flat-111-gpt2-tied/model" > /dev/null 2>&1
    "$fsdpconv" to-safetensors -- "$cases/dcp-zstd/ckpt" "$name-zstd" > /dev/null 2>&1
    "$fsdpconv" check "$name-example" --prompt every | grep -q "shard is back"
    "$fsdpconv" average "$name-example" clone/fixtures/example/checkpoint-100 "$name-mean" > /dev/null
    "$fsdpconv" push "$name-example" me/model --dry-run > /dev/null
    "$fsdpconv" to-torch "$name-example" "$name.pt" > /dev/null
    "$fsdpconv" to-safetensors "$name-example" "$name-fp8" --quantize fp8 > /dev/null 2>&1
    "$fsdpconv" to-dcp "$cases/ranks-verl-fsdp2/ckpt" "$name-dcp" > /dev/null 2>&1
    "$name/bin/python" - "$name" <<'PYTHON'
import platform, sys
from importlib.metadata import version
from importlib.resources import files
import fsdpconv, torch, torch.distributed.checkpoint as dcp, warnings

loaded, saved = fsdpconv.load_state_dict(f"{sys.argv[1]}-example"), torch.load(f"{sys.argv[1]}.pt", weights_only=True)
assert loaded and all(torch.equal(tensor, saved[name]) for name, tensor in loaded.items())
warnings.simplefilter("ignore")
norm = fsdpconv.load_state_dict("clone/fixtures/cases/ranks-verl-fsdp2/ckpt")["model.norm.weight"]
adam = {"state": {"model.norm.weight": {"step": torch.zeros(())}}, "param_groups": [{"lr": 0, "params": []}]}
state = {"model": {"model.norm.weight": torch.zeros_like(norm)}, "optimizer": adam}
dcp.load(state, checkpoint_id=f"{sys.argv[1]}-dcp")
assert torch.equal(state["model"]["model.norm.weight"], norm) and adam["state"]["model.norm.weight"]["step"] == 1
assert files("fsdpconv").joinpath("py.typed").is_file()
names = ("torch", "numpy", "click", "rich", "safetensors", "huggingface_hub", "transformers")
print(f"{sys.argv[1]}: ok on Python {platform.python_version()},", *(f"{name} {version(name)}" for name in names))
PYTHON
}

# The floors in pyproject.toml, as exact versions.
sed -nE '/^dependencies/,/^test =/s/.*"([a-z_-]+)>=([0-9.]+)".*/\1==\2/p' clone/pyproject.toml > oldest.txt
try wheel-oldest 3.11 native "$wheel[zstd]" --constraint oldest.txt
# The tests themselves need today's torch, so only the pushes that they start use the oldest client. That one
# takes the Xet path only where the repository announces it, which the stand-in's does not.
(cd "$root" && FSDPCONV_PUSH_PYTHON=$work/wheel-oldest/bin/python scripts/test.sh tests/hub/test_push.py -k "not xet" | tail -1)
rm -rf wheel-oldest
CC=/bin/false try no-compiler-newest 3.13 numpy "fsdpconv[zstd] @ git+file://$work/clone" \
    --constraint <(grep '^torch==' clone/constraints.txt)
