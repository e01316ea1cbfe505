"""The metadata of each format, as bytes that can be swapped for others. Imports no torch, so that fuzzing is quick."""

import json
import shutil
import zipfile
from pathlib import Path
from unittest.mock import patch

import fsdpconv

CASES = Path(__file__).parents[2] / "fixtures" / "cases"
_OPTIMIZER = "mp_rank_00_optim_states.pt"
# Name -> fixture, file, and whether to mutate the pickle inside the zip, which its CRC would otherwise shield.
TARGETS = {
    "dcp": ("dcp-26-fsdp-tp", "ckpt/.metadata", False),
    "dcp-112": ("dcp-112-sharded-opt", "ckpt/.metadata", False),
    "dcp-chunks": ("dcp-26-fsdp-tp", "ckpt/__1_0.distcp", False),
    "dcp-zstd": ("dcp-zstd", "ckpt/__0_0.distcp", False),
    "zip": ("ranks-placements", "ckpt/model_rank1.pt", False),
    "dtensor": ("ranks-placements", "ckpt/model_rank1.pt", True),
    "dtensor-2d": ("ranks-29-fsdp-tp", "ckpt/rank1.pt", True),
    "sharded-tensor": ("ranks-sharded-tensor", "ckpt/model_world_size_3_rank_1.pt", True),
    "module": ("bin-112-pickled-module", "ckpt/model.pt", True),
    "fairscale": ("flat-fairscale-metaseq-opt", "ckpt/checkpoint_last-shard0.pt", True),
    "xla": ("flat-xla-imitated", "ckpt/model_rank-00000000-of-00000002.pth", True),
    "non-zip": ("bin-legacy-nonzip", "ckpt/pytorch_model.bin", False),
    "safetensors": ("hfshard-uneven", "ckpt/shard-00002-model-00001-of-00001.safetensors", False),
    "dcp-scan": ("dcp-llama-uneven", "ckpt/.metadata", False),
    "zero-model": ("zero-2-tied-round-robin", "ckpt/global_step1/mp_rank_00_model_states.pt", True),
    "zero-optimizer": ("zero-2-tied-round-robin", f"ckpt/global_step1/bf16_zero_pp_rank_1_{_OPTIMIZER}", True),
    "megatron-arguments": ("megatron-llama-v0.12", "ckpt/iter_0000010/common.pt", True),
    "megatron-config": ("megatron-mixtral-ep2", "model/config.json", False),
    "adapter-config": ("zero-3-trainer-lora", "ckpt/checkpoint-1/adapter_config.json", False),
    "index": ("bin-sharded-llama-bf16", "ckpt/pytorch_model.bin.index.json", False),
    "config": ("bin-sharded-llama-bf16", "ckpt/config.json", False),
    "dcp-small-chunks": ("dcp-llama-uneven", "ckpt/__1_0.distcp", False),
    "megatron-ranks": ("megatron-ranks-gemma3-uneven", "ckpt/iter_0000010/mp_rank_00_001/model_optim_rng.pt", True),
    "deepspeed-experts": ("deepspeed-autoep", "ckpt/global_step0/mp_rank_00_model_states.pt", True),
    "training-arguments": ("zero-2-trainer", "ckpt/checkpoint-1/training_args.bin", True),
    "adam-numbered": ("ranks-verl-fsdp2", "ckpt/optim_world_size_3_rank_0.pt", True),
    "adam-zero": ("zero-2-tied-round-robin", f"ckpt/global_step1/bf16_zero_pp_rank_0_{_OPTIMIZER}", True),
    "adam-flattened": ("dcp-titan-layout", "ckpt/step-1/.metadata", False),
    "fp8-config": ("../example", "ckpt/config.json", False),
    "compressed-tensors-config": ("../example", "ckpt/config.json", False),
    "tokenizer-settings": ("../example", "ckpt/tokenizer_config.json", False),
}
_BY_BLOCK = {"type": "float", "num_bits": 8, "strategy": "block", "block_structure": [128, 128], "symmetric": True}
_COMPRESSED = {"quant_method": "compressed-tensors", "format": "float-quantized", "ignore": ["re:.*lm_head"]}
_COMPRESSED["config_groups"] = {"group_0": {"targets": ["Linear"], "weights": _BY_BLOCK}}


def _quantize_example(folder, *, is_compressed):
    options = {"model": folder / "base-model", "quantize": "fp8"}
    fsdpconv.convert(folder / "checkpoint-100", folder / "ckpt", **options)
    if is_compressed:
        config, weights = (folder / "ckpt" / name for name in ("config.json", "model.safetensors"))
        config.write_text(json.dumps(json.loads(config.read_text()) | {"quantization_config": _COMPRESSED}))
        weights.write_bytes(weights.read_bytes().replace(b'_scale_inv"', b'_scale"    '))
        (folder / "ckpt/model.safetensors.index.json").unlink()


class Target:
    def __init__(self, name, scratch):
        case, file, self._inside = TARGETS[name]
        # With today's date, or a data file that is written again would look like one of a later save.
        self._folder = shutil.copytree(CASES / case, scratch / "case", copy_function=shutil.copy)
        if case == "../example":
            _quantize_example(self._folder, is_compressed=name.startswith("compressed"))
        self._path, self._convert = (
            self._folder / file,
            fsdpconv.to_dcp if name.startswith("adam") else fsdpconv.convert,
        )
        self._options = {"model": self._folder / "model"} if name.startswith(("megatron", "deepspeed")) else {}
        self._scanned_from = 0 if name == "dcp-scan" else 1 << 30
        self.original = self._path.read_bytes()
        if self._inside:
            with zipfile.ZipFile(self._path) as archive:
                self._entries = {name: archive.read(name) for name in archive.namelist()}
            self._pickle = next(name for name in self._entries if name.endswith("/data.pkl"))
            self.original = self._entries[self._pickle]

    def exercise(self, data):
        """Whether the checkpoint converts with `data` in place. Any exception but a refusal is a bug."""
        self._path.unlink()
        if self._inside:
            with zipfile.ZipFile(self._path, "w") as archive:
                for name, contents in (self._entries | {self._pickle: data}).items():
                    archive.writestr(name, contents)
        else:
            self._path.write_bytes(data)
        try:
            with (
                patch("fsdpconv.readers.dcp.format._WORTH_SCANNING", self._scanned_from),
                patch("fsdpconv.matching.sources.InstalledTransformers.classes", lambda self, config: []),
            ):
                fsdpconv.inspect(self._folder / "ckpt", **self._options)
                self._convert(self._folder / "ckpt", self._folder / "out", threads=1, **self._options)
        except fsdpconv.Error:
            return False
        shutil.rmtree(self._folder / "out")
        return True
