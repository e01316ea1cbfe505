"""Write a bf16 model of benchmark size with save_pretrained, or compare two folders' tensors bit for bit.

make_folder.py llama-22|llama-19|gpt-oss OUT
make_folder.py compare ONE OTHER
"""

import sys
from pathlib import Path

import torch
import transformers
from safetensors import safe_open

LLAMA = {"hidden_size": 2048, "intermediate_size": 5632, "num_attention_heads": 32, "num_key_value_heads": 4}
# gpt-oss's experts at their real size, and little else.
GPT_OSS = {"num_hidden_layers": 2, "num_local_experts": 20, "vocab_size": 256}
GPT_OSS |= {"num_attention_heads": 2, "num_key_value_heads": 1}
CONFIGS = {
    "llama-22": lambda: transformers.LlamaConfig(**LLAMA, num_hidden_layers=22),
    "llama-19": lambda: transformers.LlamaConfig(**LLAMA, num_hidden_layers=19),
    "gpt-oss": lambda: transformers.GptOssConfig(**GPT_OSS),
}


def make(kind, out):
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(CONFIGS[kind](), dtype=torch.bfloat16)
    noise = (torch.randn(1_000_003, generator=torch.Generator().manual_seed(0)) * 0.02).bfloat16()
    for parameter in model.to_empty(device="cpu").parameters():
        parameter.data.view(-1).copy_(noise.repeat(parameter.numel() // len(noise) + 1)[: parameter.numel()])
    model.save_pretrained(out, max_shard_size="1GB")


def tensors_in(folder):
    files = [safe_open(path, "pt") for path in Path(folder).glob("*.safetensors")]
    return {name: file for file in files for name in file.keys()}  # noqa: SIM118 - not a dict


def compare(*folders):
    one, other = map(tensors_in, folders)
    if one.keys() != other.keys() or not one:
        raise SystemExit(f"The names differ: {sorted(one.keys() ^ other.keys())[:3]}")
    for name in one:
        if not torch.equal(*(side[name].get_tensor(name).view(torch.uint8) for side in (one, other))):
            raise SystemExit(f"{name} differs")


if __name__ == "__main__":
    compare(*sys.argv[2:]) if sys.argv[1] == "compare" else make(*sys.argv[1:])
