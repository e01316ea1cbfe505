"""Finds the optimizer's state that was saved with a checkpoint's weights: among them, or in files beside them."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from fsdpconv.errors import AmbiguousError, Error
from fsdpconv.job import Job
from fsdpconv.model.folders import INNER_FOLDER
from fsdpconv.notes import Notes
from fsdpconv.readers.checkpoint import Checkpoint, KeyPath, dotted
from fsdpconv.readers.finding.hints import is_named_as_consolidated, is_named_as_state, names_a_step
from fsdpconv.readers.finding.neighbours import is_second_model
from fsdpconv.readers.finding.search import search
from fsdpconv.readers.finding.step_names import step_number
from fsdpconv.readers.format import Candidate
from fsdpconv.readers.formats import candidates_in
from fsdpconv.readers.subtrees import is_an_average, select_weights, weight_groups
from fsdpconv.storage.base import Place
from fsdpconv.text import some

_OPTIMIZER = r"(?<![a-z])(opt|optims?|optimi[sz]ers?|adamw?)(?![a-z])"
_KEY = re.compile(rf"{_OPTIMIZER}|exp_avg|momentum_buffer|square_avg", re.I)
_FILE = re.compile(rf"{_OPTIMIZER}|(recipe|train|trainer|training)_state", re.I)
_FOLDER = re.compile(rf"{_FILE.pattern}|^global_step", re.I)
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
    own = _state_in(job.candidate, homes[-1], beside_weights=True)
    found = [own] if own else []
    for home in () if own else homes:
        beside = (each for each in _candidates_beside(job.candidate, home) if each.files != job.candidate.files)
        found += filter(None, (_state_in(each, home, beside_weights=False) for each in beside))
    if len(found) > 1:
        raise AmbiguousError(f"There are several, in {some(each.candidate.place for each in found)}.")
    if found:
        _require_the_trained_weights(job, is_beside=own is None)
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
    # Each node may have saved its own files.
    homes = weights.folders if home is weights.folders[0] else [home]
    subfolders, names = home.listing_if_allowed()
    for each in candidates_in(home, [name for name in names if _FILE.search(name)]):
        if not each.whole_folder or each.format.read_optimizer:
            files = [place / name for place in homes for name in _names_like(each, place)] if homes[1:] else each.files
            if chosen := _of_the_same_save(replace(each, files=files, folders=homes), weights):
                yield chosen
    is_one_step = names_a_step(home.name)
    for name in subfolders:
        if _FOLDER.search(name) and (is_one_step or not names_a_step(name)):
            try:
                inside = search([place / name for place in homes if (place / name).is_dir()])
            except Error:  # It is empty.
                continue
            yield from filter(None, (_of_the_same_save(each, weights) for each in inside))


def _names_like(candidate: Candidate, folder: Place) -> list[str]:
    alike = (each for each in candidates_in(folder, folder.listing()[1]) if each.pattern == candidate.pattern)
    return [file.name for each in alike for file in each.files]


def _of_the_same_save(state: Candidate, weights: Candidate) -> Candidate | None:
    """One folder may hold the files of many steps, such as model_100.pt and optimizer_100.pt."""
    if state.whole_folder:
        return state
    own = weights.named[:1] if weights.named and not weights.read().ranks else weights.files
    step = None if weights.whole_folder else step_number(own[0].name)
    if step is not None and step_number(state.files[0].name) is not None:
        files = [file for file in state.files if step_number(file.name) == step]
    elif len(own) == 1 and not weights.read().ranks and (numbers := _numbers(own[0].name)) and len(state.files) > 1:
        files = [file for file in state.files if _numbers(file.name) == numbers]
    else:
        return state
    return replace(state, files=files) if files else None


def _numbers(name: str) -> list[int]:
    return [int(number) for number in re.findall(r"[0-9]{1,18}", name)]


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
    is_all_state = (
        not beside_weights and re.search(_OPTIMIZER, _own_name(candidate), re.I) and is_named_as_state(candidate)
    )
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


def _own_name(candidate: Candidate) -> str:
    return candidate.folders[0].name if candidate.whole_folder else candidate.pattern


def _require_the_trained_weights(job: Job, *, is_beside: bool) -> None:
    """An average of the weights, or a second model, has the same names and shapes as those that were trained."""
    own, key = job.candidate, job.selection.key
    if is_an_average(key) or is_an_average(_own_name(own)):
        raise AmbiguousError("These weights are an average, and the moments are those of the trained ones.")
    if job.options.key and (job.selection.is_part or len(weight_groups(job.checkpoint)) > 1):
        try:
            is_usual = select_weights(job.checkpoint, own, Notes(quiet=True)).key == key
        except AmbiguousError:
            is_usual = False
        if not is_usual:
            raise AmbiguousError(f"Nothing says whether it is that of the weights under '{key}'.")
    if not is_beside:
        return
    folder = own.folders[0]
    is_later_model = re.fullmatch(r"(pytorch_)?model(_fsdp)?_[1-9]", folder.name) is not None
    is_usual = own.whole_folder or is_named_as_consolidated(own)
    rivals = [
        each
        for each in ([] if is_usual else candidates_in(folder, folder.listing_if_allowed()[1]))
        if not (is_named_as_state(each) or is_second_model(each) or _FILE.search(each.pattern))
        and re.sub("[0-9]+", "*", each.pattern) != re.sub("[0-9]+", "*", own.pattern)
        and (each.sharded or not own.sharded)
    ]
    if is_later_model or rivals or (is_second_model(replace(own, subpath=())) and not own.whole_folder):
        raise AmbiguousError(f"It may as well be that of other weights in {folder}.")
