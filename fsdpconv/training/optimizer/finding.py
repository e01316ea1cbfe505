"""Finds the optimizer's state that was saved with a checkpoint's weights: among them, or in files beside them."""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from fsdpconv.codes import Code
from fsdpconv.containers.torch_file import has_torch_magic
from fsdpconv.errors import AmbiguousError, DamagedError, SourceError
from fsdpconv.job import Job
from fsdpconv.model.folders import INNER_FOLDER
from fsdpconv.readers.checkpoint import Checkpoint, KeyPath, dotted
from fsdpconv.readers.finding.hints import names_a_step
from fsdpconv.readers.finding.search import search
from fsdpconv.readers.format import Candidate
from fsdpconv.readers.formats import candidates_in
from fsdpconv.readers.pickles.format import PICKLES
from fsdpconv.readers.series.grouping import group_files
from fsdpconv.readers.subtrees import weight_groups
from fsdpconv.regexes import regex
from fsdpconv.storage.base import Place
from fsdpconv.text import some
from fsdpconv.training.optimizer import pairing
from fsdpconv.training.optimizer.pairing import OPTIMIZER

_KEY = regex(rf"{OPTIMIZER}|exp_avg|momentum_buffer|square_avg", re.I)
_FILE = regex(rf"{OPTIMIZER}|(recipe|train|trainer|training)_state", re.I)
_FOLDER = regex(rf"{_FILE.pattern}|^global_step", re.I)
# Where trainers put a gathered copy of the weights, inside the folder of their step.
_COPY_FOLDERS = ("huggingface", "consolidated", "hf_model")


class Found(NamedTuple):
    candidate: Candidate
    checkpoint: Checkpoint
    paths: list[KeyPath]
    """Of the tensors that are the optimizer's, and of the objects that hide some."""
    home: Place
    """The folder of its step."""


def find_optimizer(job: Job) -> Found | None:
    """Raises where there is one, and it is unclear whether it is that of the job's weights."""
    homes = list(_homes(job.candidate))
    found = _state_in(job.candidate, homes[-1], beside_weights=True) or _beside(job, homes)
    if found:
        pairing.require_trained_weights(job, found.paths[0] if found.candidate is job.candidate else ())
    return found


def _beside(job: Job, homes: list[Place]) -> Found | None:
    found, others = list[Found](), list[Place]()
    for home in homes:
        for state in _candidates_beside(job.candidate, home):
            if own := pairing.of_the_same_save(state, job, home):
                found += filter(None, [_state_in(own, home, beside_weights=False)])
            elif _is_named_an_optimizer(state):
                others.append(state.place)
    if len(found) > 1:
        raise AmbiguousError(f"There are several, in {some(each.candidate.place for each in found)}.")
    if others and not found:
        raise AmbiguousError(f"{others[0]} is named as that of another step or model.")
    if found:
        pairing.require_one_save(job, found[0].candidate)
    return found[0] if found else None


def _homes(weights: Candidate) -> Iterator[Place]:
    """Its own folder, and those above it that are of the same step."""
    yield (folder := weights.folders[0])
    for _ in range(3):
        if not (INNER_FOLDER.fullmatch(folder.name) or folder.name in _COPY_FOLDERS):
            return
        if weights.format.read_optimizer and not re.fullmatch(r"checkpoint-[0-9]+", folder.parent.name):
            return  # Above DeepSpeed's tag lie the run's other steps, unless the Trainer made the folder.
        yield (folder := folder.parent)


def _candidates_beside(weights: Candidate, home: Place) -> Iterator[Candidate]:
    if weights.format.read_optimizer:
        return
    homes = weights.folders if home is weights.folders[0] else [home]  # Each node may have saved its own files.
    by_pattern: dict[str, list[Candidate]] = defaultdict(list)
    for folder in homes:
        names = [name for name in folder.listing_if_allowed()[1] if _FILE.search(name)]
        names = [name for name in names if name not in weights.claimed_names]
        claimed = candidates_in(folder, names)
        # torch.save takes any name, such as optimizer.state.
        rest = set(names).difference(*(each.claimed_names for each in claimed))
        rest = {name for name in rest if has_torch_magic((folder / name).open())}
        for each in (*claimed, *group_files(PICKLES, folder, list(rest))):
            by_pattern[each.pattern].append(each)
    for alike in by_pattern.values():
        yield replace(alike[0], files=[file for each in alike for file in each.files], folders=homes)
    for name in home.listing_if_allowed()[0]:
        if _FOLDER.search(name) and (names_a_step(home.name) or not name.startswith("global_step")):
            if re.search(OPTIMIZER, name, re.I) and not any(map(any, (home / name).listing_if_allowed())):
                raise DamagedError(f"{home / name} is empty, as after a copy that was cut short.", Code.INCOMPLETE)
            with suppress(SourceError):  # It holds no checkpoint's files.
                inside = search([folder / name for folder in homes if (folder / name).is_dir()])
                yield from (
                    replace(each, subpath=(name, *each.subpath)) for each in inside if not _is_own_folder(each, weights)
                )


def _is_own_folder(state: Candidate, weights: Candidate) -> bool:
    return state.folders[0].identity() == weights.folders[0].identity()


def _is_named_an_optimizer(state: Candidate) -> bool:
    return re.search(OPTIMIZER, "/".join((*state.subpath, state.pattern)), re.I) is not None


def _state_in(candidate: Candidate, home: Place, *, beside_weights: bool) -> Found | None:
    if read := candidate.format.read_optimizer:
        candidate.read()  # That proves that the files are whole.
        state = read(candidate)
        return Found(candidate, state, list(state.tensors), home) if state and state.tensors else None
    checkpoint = candidate.read()
    roots = tuple(
        {
            name.partition("param_groups")[0] + "state."
            for name in map(dotted, checkpoint.values)
            if "param_groups" in name
        }
    )
    weights = {path for paths in weight_groups(checkpoint).values() for path in paths} if beside_weights else set()
    is_all_state = not beside_weights and _is_named_an_optimizer(candidate)
    hiding = (path for path, value in checkpoint.values.items() if value.hides_tensors)
    shaped = (path for path, tensor in checkpoint.tensors.items() if tensor.shape and path not in weights)
    paths = [
        path
        for path in (*shaped, *hiding)
        if (name := dotted(path)).startswith(roots) or ((is_all_state or _KEY.search(name)) and "rng" not in name)
    ]
    if not beside_weights and checkpoint.problems:
        raise checkpoint.problems[0]
    return Found(candidate, checkpoint, paths, home) if paths else None
