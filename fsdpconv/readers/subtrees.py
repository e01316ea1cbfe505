"""Finds the model's weights among everything else that a checkpoint holds."""

import re
from collections import defaultdict
from dataclasses import dataclass
from typing import TypeVar

from fsdpconv.codes import Code
from fsdpconv.containers.unpickler import collector_paused
from fsdpconv.errors import AmbiguousError, DamagedError, Error
from fsdpconv.notes import Notes
from fsdpconv.readers.checkpoint import Checkpoint, KeyPath, Value, dotted
from fsdpconv.regexes import regex
from fsdpconv.tensors.lazy import LazyTensor, Tensors, built
from fsdpconv.text import some

_T = TypeVar("_T")
# model, module, net, state_dict, fsdp_model_state_dict
_MODEL_KEY = regex(
    r"(fsdp_?|sharded_?)?(model|module|net|network)(_?(state|sd|weights)(_?dict)?)?|state_?dict|weights", re.I
)
_AVERAGE = regex(r"(^|[_.-])(ema|swa|averaged?|avg)([_.-]|$)", re.I)
OPTIMIZER = regex(r"(^|_)(opt|optim|optims|optimi[sz]ers?)([_0-9]|$)", re.I)
_BOOKKEEPING = regex(
    r"(^|_)(sched|schedulers?|rngs?|random_states?|scaler|data_?loaders?|train_state|trainer_state|extra_state|"
    r"callbacks|loops|metrics|args|hyper_parameters|param_groups)([_0-9]|$)",
    re.I,
)
# step, epoch, best_val_loss, cuda_rng_state
_COUNTER = regex(
    r"(global_|train_)?(step|epoch|iter|iteration)s?|(best_|train_|val_)*(loss|acc|accuracy)|\w*rng(_states?)?", re.I
)
# Training state in a checkpoint that records no nesting, such as optimizer.state.exp_avg.decoder.weight
_FLATTENED_STATE = regex(r"(chained_[0-9]+\.)?optim(izer)?\.(state|param_groups|distributed)\b|rng_state/")
# state.layers.0.attention.wo.weight.ema_params
_AVERAGE_AS_STATE = regex(r"(?:state\.)?(.+)\.ema(?:_params?)?")
_PARAMETER = regex(r"(weight|bias|flat_param)$")
_MOMENT = regex(r"(^|\.)(exp_avg|exp_avg_sq|momentum_buffer|square_avg)$")


@dataclass
class Selection:
    """One sub-tree, with paths relative to it."""

    key: str
    tensors: dict[KeyPath, LazyTensor]
    values: dict[KeyPath, Value]
    module_order: list[str]
    is_training_state: bool
    is_part: bool = False
    """Whether --key has chosen only some of one set of weights."""

    def __post_init__(self) -> None:
        with collector_paused():
            self.tensors = {path: built(tensor) for path, tensor in self.tensors.items()}

    def named(self) -> Tensors:
        tensors = {dotted(path): tensor for path, tensor in self.tensors.items()}
        if len(tensors) < len(self.tensors):
            raise AmbiguousError(f"Two tensors under '{self.key}' have one dotted name. Choose a deeper --key.")
        return tensors


def is_an_average(name: str) -> bool:
    return _AVERAGE.search(name) is not None


def _is_training_state(path: KeyPath) -> bool:
    *parents, leaf = map(str, path)
    if any(OPTIMIZER.search(step) or _BOOKKEEPING.search(step) for step in parents if "." not in step):
        return True
    if parents:
        # An optimizer's own state dict is {"state": {parameter: {...}}}, or {"state": {"parameter.exp_avg": ...}}.
        return (leaf == "step" and "state" in parents[:-1]) or (_MOMENT.search(leaf) is not None and "state" in parents)
    return _FLATTENED_STATE.match(leaf) is not None


def _looks_like_weight(path: KeyPath, tensor: LazyTensor) -> bool:
    return len(tensor.shape) > 1 or re.search(r"\.|weight|bias|param", str(path[-1])) is not None


def _root_of(parents: KeyPath) -> KeyPath:
    """The innermost container that is named like a model, or else the tensor's own."""
    depths = [n for n, step in enumerate(parents, 1) if _MODEL_KEY.fullmatch(str(step))]
    return parents[: depths[-1]] if depths else parents


def weight_groups(checkpoint: Checkpoint) -> dict[KeyPath, list[KeyPath]]:
    """The sub-trees that may be a model, each with the paths of its tensors."""
    optimizers = _optimizer_roots(checkpoint)
    by_container: dict[KeyPath, list[KeyPath]] = defaultdict(list)
    for path in checkpoint.tensors:
        by_container[path[:-1]].append(path)
    groups: dict[KeyPath, list[KeyPath]] = defaultdict(list)
    for container, paths in by_container.items():
        if any(step == "state" and container[:depth] in optimizers for depth, step in enumerate(container)):
            continue
        if not container:  # The top level may mix weights with other state.
            groups[()] += [path for path in paths if not _is_training_state(path)]
        elif not any(map(_is_training_state, paths[:4])):
            groups[_root_of(container)] += paths
    likely = {
        root: paths
        for root, paths in groups.items()
        if any(_looks_like_weight(path, checkpoint.tensors[path]) for path in paths)
    }
    return likely or {root: paths for root, paths in groups.items() if paths}


def _optimizer_roots(checkpoint: Checkpoint) -> set[KeyPath]:
    """An optimizer's state dict shows by its `param_groups`, whatever it is called."""
    roots = {path[:-1] for path in checkpoint.tensors if path[-1:] == ("param_groups",)}
    return roots | {path[: path.index("param_groups")] for path in checkpoint.values if "param_groups" in path}


def select_weights(checkpoint: Checkpoint, where: object, notes: Notes) -> Selection:
    """The sub-tree that is the model, where the user named none."""
    groups = weight_groups(checkpoint)
    if not groups:
        raise _why_no_weights(checkpoint, where)
    root = _choose_root(groups, where, notes)
    tensors = {path[len(root) :]: checkpoint.tensors[path] for path in groups[root]}
    # In a file of weights alone, a tensor named `step` is one of the model's buffers.
    has_other_state = bool(checkpoint.values) or len(tensors) < len(checkpoint.tensors)
    if not root and has_other_state:
        tensors = _without_counters(tensors, notes)
    values = {path[-1:]: value for path, value in checkpoint.values.items() if path and path[:-1] == root}
    return Selection(dotted(root), tensors, values, checkpoint.module_order.get(root, []), False)


def _why_no_weights(checkpoint: Checkpoint, where: object) -> Error:
    if checkpoint.problems:
        return checkpoint.problems[0]
    if not checkpoint.tensors:
        return DamagedError(f"{where} holds no tensors, or only inside objects of classes that are not modules.")
    return AmbiguousError(
        f"{where} holds no model weights, only optimizer or other training state ({some(top_keys(checkpoint))}). "
        "The weights are usually in a folder or file beside it. To export this state itself, name it with --key."
    )


def _choose_root(groups: dict[KeyPath, list[KeyPath]], where: object, notes: Notes) -> KeyPath:
    """The trained weights go before an average of them, and a sub-tree that is named like a model before others."""
    roots = [root for root in groups if not is_an_average(dotted(root))] or list(groups)
    preferred = [root for root in roots if _is_named_a_model(root, groups[root])] or roots
    keys = {root: dotted(root) or "." for root in groups}
    if len(preferred) > 1:
        raise AmbiguousError(
            f"{where} holds several sets of weights: {some(keys.values(), 10)}. "
            "Choose one with --key ('.' is the top level).",
            Code.SEVERAL_MODELS,
        )
    chosen = keys.pop(preferred[0])
    if keys:
        notes.report(
            Code.OUTSIDE_MODEL,
            f"Took the weights under '{chosen}', and left out {some(keys.values())}.",
            "--key chooses others.",
        )
    return preferred[0]


def _without_counters(tensors: dict[KeyPath, LazyTensor], notes: Notes) -> dict[KeyPath, LazyTensor]:
    counters = [path for path in tensors if _COUNTER.fullmatch(dotted(path))]
    if not counters or len(counters) == len(tensors):
        return tensors
    notes.tell(f"Left out {some(map(dotted, counters))} as training state. --key . keeps the whole top level.")
    return {path: tensor for path, tensor in tensors.items() if path not in counters}


def _is_named_a_model(root: KeyPath, paths: list[KeyPath]) -> bool:
    if root:
        return _MODEL_KEY.fullmatch(str(root[-1])) is not None
    return any("." in str(path[0]) for path in paths)


def top_keys(checkpoint: Checkpoint) -> list[str]:
    keys = (dotted(path[:1]).partition(".")[0] for path in (*checkpoint.tensors, *checkpoint.values))
    return [key for key in dict.fromkeys(keys) if key]


def _below(entries: dict[KeyPath, _T], key: str) -> dict[KeyPath, _T]:
    """The entries under a dotted key that ends where a container does."""
    found = {}
    for path, entry in entries.items():
        prefix = ""
        for depth, step in enumerate(path):
            prefix += f"{step}."
            if len(prefix) > len(key):
                if prefix == f"{key}.":
                    found[path[depth + 1 :]] = entry
                break
    return found


def _select_key(checkpoint: Checkpoint, key: str) -> Selection | None:
    """The sub-tree at a dotted path; `.` is the top level."""
    if key == ".":
        weights_only = weight_groups(checkpoint).get(())
        is_state = not weights_only
        tensors = {path: checkpoint.tensors[path] for path in weights_only or checkpoint.tensors}
        return Selection(
            "", tensors, checkpoint.values if is_state else {}, checkpoint.module_order.get((), []), is_state
        )
    tensors, values = _below(checkpoint.tensors, key), _below(checkpoint.values, key)
    if () in tensors:
        tensors = {(key,): tensors[()]}
    if not tensors and not values:  # The key may end inside a dotted name.
        inside = {dotted(path): tensor for path, tensor in checkpoint.tensors.items()}
        tensors = {(name[len(key) + 1 :],): t for name, t in inside.items() if name.startswith(f"{key}.")}
        if not tensors:
            return None
    if averaged := _averaged_parameters(tensors):
        return Selection(key, averaged, {}, [], is_training_state=False)
    groups = [{checkpoint.tensors[path] for path in paths} for paths in weight_groups(checkpoint).values()]
    weights, chosen = set().union(*groups), set(tensors.values())
    like_weights = sum(t in weights or _PARAMETER.search(dotted(path[-1:])) is not None for path, t in tensors.items())
    is_state = 2 * like_weights <= len(tensors)
    return Selection(
        key,
        tensors,
        values,
        _below(checkpoint.module_order, key).get((), []),
        is_state,
        any(chosen < group for group in groups),
    )


def _averaged_parameters(tensors: dict[KeyPath, LazyTensor]) -> dict[KeyPath, LazyTensor]:
    """An average of the weights that is kept as an optimizer's state, and is all that that holds but counters."""
    matches = [(_AVERAGE_AS_STATE.fullmatch(dotted(path)), tensor) for path, tensor in tensors.items()]
    if any(match is None and tensor.shape for match, tensor in matches):
        return {}
    return {(match[1],): tensor for match, tensor in matches if match}


def select(checkpoint: Checkpoint, key: str | None, where: object, notes: Notes) -> Selection:
    """The sub-tree that --key names, or else the model's weights."""
    if key is None:
        return select_weights(checkpoint, where, notes)
    selection = _select_key(checkpoint, key.strip(".") or ".")
    if selection is None and OPTIMIZER.search(key):
        selection = _select_optimizer(checkpoint, key.partition(".")[2])
    if selection is None:
        subtrees = dict.fromkeys(dotted(path[:-1][:2]) or "." for path in (*checkpoint.tensors, *checkpoint.values))
        raise AmbiguousError(f"{where} has nothing under --key '{key}'. It has: {some(subtrees, 12)}.")
    return selection


def _select_optimizer(checkpoint: Checkpoint, inner_key: str) -> Selection | None:
    """Trainers call it optimizer, optim or opt, or give it files of its own, in which it is the top level."""
    keys = top_keys(checkpoint)
    spellings = [key for key in keys if OPTIMIZER.search(key)]
    if len(spellings) != 1 and "param_groups" not in keys:
        return None
    steps = [step for step in (*spellings[:1], inner_key) if step]
    return _select_key(checkpoint, ".".join(steps) or ".")
