"""Whether an optimizer's state is that of some weights. Another step's or model's has the same names and shapes."""

import re
from dataclasses import replace

from fsdpconv.codes import Code
from fsdpconv.errors import AmbiguousError, DamagedError
from fsdpconv.job import Job
from fsdpconv.notes import Notes
from fsdpconv.readers.checkpoint import KeyPath, dotted
from fsdpconv.readers.finding.hints import is_named_as_consolidated, is_named_as_state
from fsdpconv.readers.finding.neighbours import is_second_model
from fsdpconv.readers.format import Candidate
from fsdpconv.readers.formats import candidates_in
from fsdpconv.readers.series.merging import STEP_KEYS
from fsdpconv.readers.subtrees import is_an_average, select_weights, weight_groups
from fsdpconv.regexes import regex
from fsdpconv.storage.base import Place

OPTIMIZER = r"(?<![a-z])(opt(?!-[0-9.]+[mb])|optims?|optimi[sz]ers?|adamw?)(?![a-z])"  # opt-125m is a model.
# The parts of a name that say what it holds or which rank saved it, and not of which step or model it is.
_USUAL = regex(
    rf"{OPTIMIZER}|world_?size[-_]?[0-9]+|(rank|shard|node|[dtps]+p)[-_.]?[0-9]+|[-_0-9]+of[-_][0-9]+|^global_step[0-9]+$"
    r"|(?<![a-z])(diffusion|pytorch|model|module|net|weights|adapter|consolidated|full|fsdp|sharded|dcp|dist|states?|dict"
    r"|recipe|train(er|ing)?|checkpoint|ckpt|global|step|epoch|iter|pth?|bin|pkl|tar|dat|safetensors)(?![a-z])"
)
_ACCELERATES_FIRST = ("pytorch_model_fsdp_0", "pytorch_model_0", "optimizer_0")

_Label = frozenset[str]


def _label(*names: str) -> _Label:
    """What tells model_best.pt from model_100.pt, and pairs it with optimizer_best.pt."""
    rest = " ".join(_USUAL.sub(" ", name.lower()) for name in names if name not in _ACCELERATES_FIRST)
    return frozenset(word.lstrip("0") or "0" for word in re.findall(r"[a-z]+|[0-9]+", rest))


def _labels_of_weights(job: Job, home: Place) -> set[_Label]:
    weights = job.candidate
    if weights.whole_folder:
        return {_label() if home is weights.folders[0] else _label(weights.folders[0].name)}
    read = set(job.checkpoint.rank_files.values())
    return {_label(file.name) for file in weights.files if not read or str(file) in read}


def of_the_same_save(state: Candidate, job: Job, home: Place) -> Candidate | None:
    """With only those of its files that are labelled as the weights are, or else not at all."""
    for wanted in (_labels_of_weights(job, home), {_label()}):
        if state.whole_folder and _label(*state.subpath) in wanted:
            return state
        if not state.whole_folder and (files := [f for f in state.files if _label(*state.subpath, f.name) in wanted]):
            return state if len(files) == len(state.files) else replace(state, files=files)
    return None


def require_one_save(job: Job, state: Candidate) -> None:
    """For a state that has files of its own."""
    weights, folder = job.candidate, job.candidate.folders[0]
    is_labelled = bool(_label(*state.subpath, "" if state.whole_folder else state.files[0].name))
    if weights.whole_folder:
        has_rivals = re.fullmatch(r"(pytorch_)?model(_fsdp)?_[1-9]", folder.name) is not None
    else:
        read = set(job.checkpoint.rank_files.values()) or set(map(str, weights.files))
        has_rivals = not is_named_as_consolidated(weights) and any(
            str(file) not in read and not re.search(rf"{OPTIMIZER}|_state\b", file.name.lower())
            for each in candidates_in(folder, folder.listing_if_allowed()[1])
            if not (is_named_as_state(each) or is_second_model(each)) and (each.sharded or not job.checkpoint.ranks)
            for file in each.files
        )
    if not is_labelled and (has_rivals or (is_second_model(replace(weights, subpath=())) and not weights.whole_folder)):
        raise AmbiguousError(f"It may as well be that of other weights in {folder}.")
    for path in [(key,) for key in STEP_KEYS]:
        steps = [each.values[path].load() for each in (job.checkpoint, state.read()) if path in each.values]
        if len(steps) == 2 and all(type(step) is int for step in steps) and steps[0] != steps[1]:
            message = f"The weights were saved at {path[0]} {steps[0]}, and {state.place} at {steps[1]}."
            raise DamagedError(message, Code.MIXED_RANKS)


def require_trained_weights(job: Job, path: KeyPath) -> None:
    """`path` is that of one of the optimizer's tensors, if those lie among the weights."""
    weights, key = job.candidate, job.selection.key
    if is_an_average(key) or is_an_average(weights.folders[0].name if weights.whole_folder else weights.pattern):
        raise AmbiguousError("These weights are an average, and the moments are those of the trained ones.")
    others = (
        [dotted(root) for root in weight_groups(job.checkpoint) if dotted(root) != key]
        if path or job.options.key
        else []
    )
    owner = _label(f".{dotted(path)}".partition(".state.")[0])
    if job.selection.is_part:
        raise AmbiguousError(f"It is that of more than the weights under '{key}'.")
    if named := [other for other in others if owner & _label(other) - _label(key)]:
        raise AmbiguousError(f"It is named as that of the weights under '{named[0]}'.")
    if job.options.key and others and not owner & _label(key) and not _is_the_usual_choice(job):
        raise AmbiguousError(f"Nothing says whether it is that of the weights under '{key}'.")


def _is_the_usual_choice(job: Job) -> bool:
    try:
        return select_weights(job.checkpoint, job.candidate, Notes(quiet=True)).key == job.selection.key
    except AmbiguousError:
        return False
