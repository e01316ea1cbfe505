"""Convert two small mixtures of experts, and give the results to programs that know only the published names.

    python scripts/try_consumers.py LLAMA_CPP_DIR

transformers 4.57 must give the logits that transformers 5 gave before the save, and the converter in a checkout of
llama.cpp must map every tensor. This installs 4.57 into a temporary folder, and downloads GPT-2's tokenizer.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
import transformers

import fsdpconv

OLD_RELEASE = ["transformers==4.57.6", "tokenizers>=0.22,<=0.23", "huggingface_hub<1", "requests", "sentencepiece"]
SIZES = {"vocab_size": 50304, "hidden_size": 64, "intermediate_size": 48, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 4, "num_experts_per_tok": 2, "eos_token_id": 50256}
MODELS = {
    "olmoe": {"num_experts": 4},
    "glm4_moe": {"n_routed_experts": 4, "moe_intermediate_size": 32, "head_dim": 16, "num_nextn_predict_layers": 0},
}
GLM_TOKENS = ["[gMASK]", "<|user|>", "<|observation|>"]  # llama.cpp looks them up.
IDS = torch.arange(3, 40)[None]
LOAD_IN_OLD_RELEASE = """
import torch, transformers
assert transformers.__version__.startswith("4.57")
model, info = transformers.AutoModelForCausalLM.from_pretrained("out", output_loading_info=True)
assert not any(info.values()), info
ids, wanted = torch.load("logits.pt")
torch.testing.assert_close(model(ids).logits, wanted, atol=1e-5, rtol=1e-4)
"""


def train_and_convert(model_type):
    """Returns how many numbers the result holds."""
    config = transformers.AutoConfig.for_model(model_type, **SIZES | MODELS[model_type])
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for parameter in model.parameters():
        parameter.normal_(std=0.2)
    torch.save((IDS, model(IDS).logits), "logits.pt")
    config.architectures = [type(model).__name__]
    config.save_pretrained("base")
    tokenizer = transformers.AutoTokenizer.from_pretrained("openai-community/gpt2")
    tokenizer.add_tokens(GLM_TOKENS, special_tokens=True)
    tokenizer.save_pretrained("base")
    dcp.save({"model": model.state_dict()}, checkpoint_id="ckpt", no_dist=True)
    return fsdpconv.convert("ckpt", "out", model="base", strict=True).parameters


def main(llama_cpp):
    sys.path.append(str(llama_cpp / "gguf-py"))
    import gguf

    with tempfile.TemporaryDirectory() as work:
        install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", f"{work}/old"]
        subprocess.run([*install, *OLD_RELEASE], check=True)
        for model_type in MODELS:
            os.mkdir(f"{work}/{model_type}")
            os.chdir(f"{work}/{model_type}")
            parameters = train_and_convert(model_type)
            with_old_release = os.environ | {"PYTHONPATH": f"{work}/old"}
            subprocess.run([sys.executable, "-c", LOAD_IN_OLD_RELEASE], env=with_old_release, check=True)
            converter = [sys.executable, llama_cpp / "convert_hf_to_gguf.py", "out", "--outfile", "out.gguf"]
            subprocess.run(converter, env=with_old_release, check=True)
            assert sum(tensor.n_elements for tensor in gguf.GGUFReader("out.gguf").tensors) == parameters
            print(f"{model_type}: transformers 4.57 gives the same logits, and the GGUF has all {parameters:,} numbers")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
