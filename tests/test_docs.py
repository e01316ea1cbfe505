"""The examples that the docs mark as tested, and the README's first command."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from torch.distributed.checkpoint.state_dict import get_state_dict
from transformers import AutoTokenizer, Trainer, TrainerCallback, TrainingArguments

from fsdpconv.cli import commands
from tests.support.common import (
    FIXTURES,
    IDS,
    ROOT,
    TORCHRUN,
    assert_same,
    language_model,
    load_strictly,
    save_config,
    save_dcp,
)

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
    marked = r"<!-- tested \w+ torchrun -->\n```\w+\n(.*?)```"
    command, code = re.findall(marked, PAGES["training.md"], re.DOTALL)
    subprocess.run(["bash", "-ec", command], env=ENVIRONMENT, check=True)
    proof = """
def saved(kind, rank):
    return torch.load(f"fixtures/cases/ranks-verl-fsdp2/ckpt/{kind}_world_size_3_rank_{rank}.pt", weights_only=False)
weights, states = ([saved(kind, rank) for rank in range(3)] for kind in ("model", "optim"))
for number, (name, parameter) in enumerate(model.named_parameters()):
    assert torch.equal(parameter.full_tensor(), torch.cat([each[name].to_local() for each in weights]))
    moment = torch.cat([each["state"][number]["exp_avg"].to_local() for each in states])
    assert torch.equal(optimizer.state[parameter]["exp_avg"].full_tensor(), moment)
# gloo's threads can abort an interpreter that is shutting down, so the ranks leave together and skip the shutdown.
dist.barrier()
import os
os._exit(0)
"""
    Path("resume.py").write_text(code + proof)
    subprocess.run([*TORCHRUN, "--nproc-per-node=2", "resume.py"], check=True, timeout=300)


def test_every_option_is_documented():
    manual = "".join(PAGES.values())
    for name in commands.NAMES:
        assert [p.flag for p in commands.load(name).parameters if not p.positional and p.flag not in manual] == []


def test_the_walkthrough_shows_what_is_printed(clone):
    def steady(text):
        return re.sub(r"in [0-9.]+ s\.", "", text)

    sessions = "".join(re.findall(r"```console\n(.*?)```", PAGES["walkthrough.md"], re.DOTALL))
    exchanges = re.findall(r"^\$ (.*\n(?:> .*\n)*)((?:(?!\$ ).*\n)*)", sessions, re.MULTILINE)
    assert len(exchanges) == 5
    for command, shown in exchanges:
        command = command.replace("\n> ", "\n")
        said = subprocess.check_output(
            command, shell=True, cwd="fixtures/example", env=ENVIRONMENT, stderr=subprocess.STDOUT
        )
        assert steady(said.decode()) == steady(shown)


def test_the_trainer_resumes_on_one_device():
    """Two steps are saved in the folders that accelerate's FSDP makes, and the next two must be as without a break."""

    def trainer(folder, **options):
        settings = {"max_steps": 4, "per_device_train_batch_size": 2, "learning_rate": 0.01, "weight_decay": 0.1}
        arguments = TrainingArguments(folder, save_steps=2, use_cpu=True, disable_tqdm=True, **settings)
        return Trainer(
            language_model(), arguments, train_dataset=[{"input_ids": IDS[0], "labels": IDS[0]}] * 8, **options
        )

    class SaveSharded(TrainerCallback):
        def on_save(self, args, state, control, model, optimizer, **_):
            if state.global_step == 2:
                weights, moments = get_state_dict(model, optimizer.optimizer)
                save_dcp({"model": weights}, "checkpoint-500/pytorch_model_fsdp_0")
                save_dcp({"optimizer": moments}, "checkpoint-500/optimizer_0")
                for name in ("scheduler.pt", "trainer_state.json"):
                    shutil.copy(f"unbroken/checkpoint-2/{name}", "checkpoint-500")

    (unbroken := trainer("unbroken", callbacks=[SaveSharded()])).train()
    save_config(unbroken.model, "base-model")
    (code,) = re.findall(r"<!-- tested with the Trainer -->\n```sh\n(.*?)```", PAGES["training.md"], re.DOTALL)
    subprocess.run(["bash", "-ec", code], env=ENVIRONMENT, check=True)
    (resumed := trainer("second")).train(resume_from_checkpoint="resumed")
    assert_same(resumed.model.state_dict(), unbroken.model.state_dict())


def test_every_link_leads_somewhere():
    for path in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")):
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", path.read_text()):
            headings = re.findall(r"^#+ (.*)", (path.parent / target if target else path).read_text(), re.MULTILINE)
            assert not anchor or anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
