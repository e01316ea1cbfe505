"""The examples that the docs mark as tested, and the README's first command."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from transformers import AutoTokenizer

import fsdpconv
from fsdpconv.cli import commands
from tests.support.common import FIXTURES, ROOT, TORCHRUN, load_strictly

PAGES = {path.name: path.read_text() for path in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))}
EXAMPLES = [
    pytest.param(language, code, id=page)
    for page, text in PAGES.items()
    for language, code in re.findall(r"<!-- tested -->\n```(\w+)\n(.*?)```", text, re.DOTALL)
]
ENVIRONMENT = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}


@pytest.fixture
def clone():
    shutil.copytree(FIXTURES, "fixtures")


@pytest.mark.parametrize(("language", "code"), EXAMPLES)
def test_example_runs(language, code, clone):
    interpreter = {"sh": ["bash", "-e"], "python": [sys.executable]}[language]
    done = subprocess.run([*interpreter, "-c", code], env=ENVIRONMENT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_the_readmes_first_command_gives_a_model_that_speaks(clone):
    (command,) = re.findall(r"\.venv/bin/(fsdpconv to-safetensors .*)", PAGES["README.md"])
    subprocess.run(command, shell=True, env=ENVIRONMENT, check=True)
    tokenizer = AutoTokenizer.from_pretrained("out")
    ids = load_strictly("out").generate(tokenizer("every", return_tensors="pt").input_ids, max_new_tokens=10)
    assert tokenizer.decode(ids[0], skip_special_tokens=True) == "every shard is back in its place"


def test_the_way_back_into_training(clone):
    (code,) = re.findall(r"<!-- tested with torchrun -->\n```python\n(.*?)```", PAGES["recipes.md"], re.DOTALL)
    fsdpconv.convert("fixtures/example/checkpoint-100", "out", model="fixtures/example/base-model")
    proof = """
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
dcp_to_torch_save("fixtures/example/checkpoint-100/pytorch_model_fsdp_0", f"saved{dist.get_rank()}.pt")
saved = torch.load(f"saved{dist.get_rank()}.pt")["model"]
for model in (first, second):
    held = {name: tensor.full_tensor() for name, tensor in model.state_dict().items()}
    assert held.keys() == saved.keys() and all(torch.equal(held[name], saved[name]) for name in saved)
dist.destroy_process_group()
"""
    Path("resume.py").write_text(code + proof)
    subprocess.run([*TORCHRUN, "resume.py"], check=True, timeout=300)


def test_every_option_is_documented():
    manual = "".join(PAGES.values())
    for name in commands.NAMES:
        assert [p.flag for p in commands.load(name).parameters if not p.positional and p.flag not in manual] == []
