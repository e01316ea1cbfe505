"""The small files in which accelerate and the Trainer say how far a run has got."""

import json
from contextlib import suppress
from typing import Any, NamedTuple

from fsdpconv.codes import Code
from fsdpconv.job import Job
from fsdpconv.model.assets.file import Assets, copy_of, report_foreign_links
from fsdpconv.model.folders import Folder
from fsdpconv.readers.checkpoint import nested
from fsdpconv.readers.pickles.format import load_file
from fsdpconv.regexes import regex
from fsdpconv.training.optimizer.moving import Optimizer

PROGRESS_FILE = regex(r"trainer_state\.json|scheduler\.(pt|bin)|scaler\.pt|custom_checkpoint_[0-9]+\.pkl")
_SCHEDULER = "scheduler.pt"
_FOR_EACH_GROUP = ("base_lrs", "_last_lr", "lr_lambdas", "min_lrs")


class Progress(NamedTuple):
    groups: list[dict[str, Any]]
    copies: Assets
    changed: dict[str, object]
    """Files that are saved anew."""
    loader: str


def progress_of(optimizer: Optimizer, job: Job) -> Progress:
    home, groups, changed = Folder(optimizer.home, str(optimizer.home), True), optimizer.groups, dict[str, object]()
    copies = {name: copy_of(name, home) for name in home.names if PROGRESS_FILE.fullmatch(name)}
    report_foreign_links(copies, job.notes)
    if "trainer_state.json" not in copies:
        if not any(name.startswith("scheduler.") for name in copies):
            job.notes.tell("There is no scheduler's file to copy, so set the learning rate's schedule yourself.")
        return Progress(groups, copies, changed, "accelerator.load_state")
    if _SCHEDULER not in copies:
        message = f"{home.label} has no {_SCHEDULER}, without which the Trainer skips the optimizer in silence."
        job.notes.report(Code.FEW_LOADERS, message)
        return Progress(groups, copies, changed, "accelerator.load_state")
    # The Trainer makes two groups. DeepSpeed drops one that is empty, and makes just one if its config names the Adam.
    is_one_short = len(groups) == 1 and job.checkpoint.format.startswith("deepspeed")
    if is_one_short and (schedule := _for_two_groups(home)):
        job.notes.tell("Added an empty group to the optimizer and its scheduler, since the Trainer makes two.")
        groups, changed = [*groups, groups[0] | {"params": [], "weight_decay": 0.0}], {_SCHEDULER: schedule}
        del copies[_SCHEDULER]
    return Progress(groups, copies, changed, "accelerator.load_state or the Trainer's resume_from_checkpoint")


def _for_two_groups(home: Folder) -> dict[str, Any] | None:
    """None if the scheduler's state is not all plain values."""
    saved = load_file(home.place / _SCHEDULER)
    state = nested({path: value.load() for path, value in saved.values.items()})
    with suppress(TypeError, AttributeError):
        json.dumps(state)
        doubled = {key: state[key] * 2 for key in _FOR_EACH_GROUP if isinstance(state.get(key), list)}
        return None if saved.tensors else state | doubled
    return None
