"""A situation in which a message gives advice, and what following that must lead to."""

import json
import shutil
from pathlib import Path
from typing import NamedTuple

import peft
import torch
import transformers

from tests.support.common import FIXTURES, IDS, assert_same, load_strictly, read_folder, read_json, save_dcp

SCENARIOS = []
TOKENIZER = FIXTURES / "example/base-model"


class Scenario(NamedTuple):
    phrases: tuple
    """Words from each message that the command must show."""
    command: str
    remedies: tuple
    """Each is some options to add, or a whole other command."""
    prepare: object
    """Sets the scene. Gives what judges `out` after a remedy, or one such judge for each."""


def advises(phrases, command, *remedies):
    def register(prepare):
        SCENARIOS.append(Scenario((phrases,) if isinstance(phrases, str) else phrases, command, remedies, prepare))
        return prepare

    return register


def stored(state, folder="ckpt"):
    """Saves a checkpoint, and gives the judge that wants its tensors as they are."""
    save_dcp({"model": state}, folder)
    return holds(state)


def holds(state):
    return lambda: assert_same(read_folder("out"), state)


def _assert_alike(opened, model):
    with torch.no_grad():
        torch.testing.assert_close(
            opened.eval()(input_ids=IDS)[0], model.eval()(input_ids=IDS)[0], atol=2e-4, rtol=1e-4
        )


def computes_as(model):
    def judge():
        _assert_alike(
            load_strictly("out", getattr(transformers, read_json("out/config.json")["architectures"][0])), model
        )

    return judge


def adapts_as(model):
    return lambda: _assert_alike(peft.PeftModel.from_pretrained(load_strictly("base"), "out"), model)


def succeeds():
    """For a remedy that writes nothing, and so shows by its exit status and by the message being gone."""


def config_like(folder, name="wrong", **changes):
    Path(name).mkdir()
    fields = read_json(Path(folder, "config.json")) | changes
    Path(name, "config.json").write_text(json.dumps({key: value for key, value in fields.items() if value is not None}))


def with_tokenizer(folder):
    for path in TOKENIZER.glob("tokenizer*"):
        shutil.copy(path, folder)
