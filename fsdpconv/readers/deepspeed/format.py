"""Claims a DeepSpeed tag folder, and puts the state dict together from its files."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from fsdpconv import limits
from fsdpconv.codes import Code
from fsdpconv.containers.torch_file import open_torch_file
from fsdpconv.containers.torch_tensors import is_tensor, naturals, plain_tensor
from fsdpconv.containers.unpickler import collector_paused
from fsdpconv.errors import AmbiguousError, DamagedError, UnsupportedError, parsing
from fsdpconv.notes import Notes
from fsdpconv.parallel import open_each
from fsdpconv.readers.checkpoint import Checkpoint, Value, contained
from fsdpconv.readers.deepspeed import files, moments, partitions, whole_files
from fsdpconv.readers.deepspeed.files import StateFile, TagFolder, unsupported
from fsdpconv.readers.format import Candidate, Format
from fsdpconv.readers.pickles.format import PICKLES
from fsdpconv.storage.base import Place
from fsdpconv.tensors import views
from fsdpconv.tensors.copies import RankSlices
from fsdpconv.tensors.lazy import LazyTensor, Shape, Tensors
from fsdpconv.tensors.stored import Stored, storage_key
from fsdpconv.text import rank_list

_WHOLE_MODEL_FILE = "mp_rank_00_model_states.pt"
_ROOT = "module"
PIPELINE = "deepspeed-pipeline"


def _claim(folder: Place, names: list[str]) -> list[Candidate]:
    if not any(map(files.NAME.fullmatch, names)):
        return []
    patterns = (files.NAME, files.PIPELINE_LAYER, files.EXPERT)
    ours = [folder / name for name in names if any(pattern.fullmatch(name) for pattern in patterns)]
    return [Candidate(DEEPSPEED, "*_states.pt", [folder], ours, True, whole_folder=True)]


def _narrowed(candidate: Candidate) -> Candidate:
    """The model file of stages 0 to 2 is a whole state dict in the training dtype, for those who point at it."""
    if [file.name for file in candidate.named] != [_WHOLE_MODEL_FILE]:
        return candidate
    return Candidate(PICKLES, _WHOLE_MODEL_FILE, candidate.folders, list(candidate.named), True, named=candidate.named)


def _read(candidate: Candidate, notes: Notes) -> Checkpoint:
    folders = files.sort_files(candidate)
    with collector_paused(), parsing(candidate):
        model = _model_file(folders, 0, candidate)
        count = model.fields.get("mp_world_size", 1)
        limits.enforce(count, limits.RANKS, "ranks", candidate)
        models = [
            model,
            *(_model_file(folders, number, candidate) for number in range(1, max(count, max(folders) + 1))),
        ]
        files.require_one_step(models, candidate)
        state, has_experts = model.fields.get(_ROOT), any(files.EXPERT.fullmatch(each.name) for each in candidate.files)
        settings = model.fields.get("ds_config") or {}
        if _setting(settings, "zero_optimization", "mics_shard_size") > 0:
            raise unsupported(candidate, "MiCS")

        if not isinstance(state, dict):
            if has_experts:
                raise unsupported(candidate, "experts inside a pipeline")
            format, state, tensors = PIPELINE, {}, whole_files.pipeline_layers(candidate)
        elif len(models) > 1 and (has_experts or _setting(settings, "tensor_parallel", "autotp_size") < 2):
            raise unsupported(candidate, "tensor parallelism other than a dense model's AutoTP")
        elif has_experts or (model.fields.get("num_experts") and not folders[0].is_stage_3):
            format, tensors = "deepspeed-moe", model.tensors(state) | whole_files.experts(candidate, model)
        else:
            formats, slices = zip(
                *(_state_dict(*each, notes) for each in zip(models, folders.values(), strict=True)), strict=True
            )
            if len(set(formats)) > 1:
                raise DamagedError(
                    f"{candidate} is incomplete: mp_rank_{formats.index(min(formats)):02} has no *_optim_states.pt, "
                    "and others do. If each node saved to its own disk, pass every node's folder as SRC.",
                    Code.INCOMPLETE,
                )
            format, tensors = formats[0], _as_slices(slices, candidate) if slices[1:] else slices[0]
        if format in (PIPELINE, "deepspeed-moe") and folders[0].optimizers:
            notes.tell("The weights are those of the model's own files, in the dtype of training.")
        others = {name: each for name, each in state.items() if not is_tensor(each)}

    checkpoint = Checkpoint(
        format, {(_ROOT, name): tensor for name, tensor in tensors.items()}, files=len(candidate.files)
    )
    checkpoint.values = {(_ROOT, name): Value([partial(_itself, each)]) for name, each in others.items()}
    for key in ("global_steps", "pytorch-lightning_version"):
        if key in model.fields:
            checkpoint.values[key,] = Value([partial(_itself, model.fields[key])])
    if format == "deepspeed-moe" and isinstance(settings, dict):  # AutoEP's, which may override the model's router.
        checkpoint.values["expert_parallel",] = Value([partial(_itself, settings.get("expert_parallel"))])
    checkpoint.ranks = sum(len(folder.optimizers) for folder in folders.values()) or None
    rank_files = dict(enumerate(each.place for each in models)) if models[1:] else folders[0].optimizers
    checkpoint.rank_files = {rank: str(place) for rank, place in rank_files.items()}
    return checkpoint


def _model_file(folders: dict[int, TagFolder], number: int, where: object) -> StateFile:
    if number not in folders or 0 not in folders[number].models:
        owner = f"mp_rank_{number:02}" if number or len(folders) > 1 else "rank 0"
        raise DamagedError(
            f"{where} is incomplete: the *_model_states.pt of {owner} is missing, and only that describes what the "
            "rank held. If each node saved to its own disk, pass every node's folder as SRC.",
            Code.INCOMPLETE,
        )
    return StateFile(folders[number].models[0])


def _setting(settings: Any, section: str, name: str) -> int:
    fields = settings.get(section) if isinstance(settings, dict) else None
    value = fields.get(name) if isinstance(fields, dict) else None
    return value if type(value) is int else 0


def _state_dict(model: StateFile, folder: TagFolder, notes: Notes) -> tuple[str, Tensors]:
    """The format's name, and what one model file and its ZeRO partitions hold."""
    format, trained = _trained(model, folder, notes)
    stored = model.tensors(model.fields[_ROOT])
    if format == "deepspeed-zero" and not folder.is_stage_3:
        _compare_with_model_file(trained, stored, folder, notes)
    return format, _completed(trained | _frozen(model, folder), stored, model, is_partitioned=folder.is_stage_3)


def _as_slices(ranks: Sequence[Tensors], where: object) -> Tensors:
    if any(each.keys() != ranks[0].keys() for each in ranks):
        raise DamagedError(
            f"The model files in {where} name other tensors, so they are of different runs.", Code.MIXED_RANKS
        )
    error = AmbiguousError(
        f"{where} has slices of DeepSpeed's AutoTP, and only the model's shapes say how those join. Nothing is lost: "
        "name a Hugging Face model's folder or Hub id with --model, or describe any other with --layout.",
        Code.NO_LAYOUT,
    )
    return {name: RankSlices([each[name] for each in ranks], error) for name in ranks[0]}


def _itself(value: Any) -> Any:
    return value


def _trained(model: StateFile, folder: TagFolder, notes: Notes) -> tuple[str, Tensors]:
    """The format's name, and the parameters that the optimizer had."""
    where, listed = folder.candidate, model.fields.get("param_shapes")
    universal = where.folders[0] / files.UNIVERSAL_FOLDER
    if listed and not folder.optimizers and universal.is_dir():
        if model.fields.get("mp_world_size", 1) != 1:
            raise unsupported(where, "tensor parallelism in a universal checkpoint")
        shapes = {name: shape for group in partitions.shapes_of(listed) for name, shape in group.items()}
        return "deepspeed-universal", {name: _universal(universal, name, shape) for name, shape in shapes.items()}
    if not folder.optimizers:
        if folder.is_stage_3:
            folder.require({}, model.fields.get("dp_world_size") or 1, "optim")
        if listed:
            notes.tell("There are no optim_states files, which have the weights in fp32, so they are as in training.")
        return "deepspeed", {}
    first = partitions.read_partition(folder.optimizers[min(folder.optimizers)])
    places = folder.require(folder.optimizers, first.world, "optim")
    found = [first, *open_each(partitions.read_partition, places[1:], remote=places[0].remote)]
    if any((each.world, each.is_stage_3) != (first.world, folder.is_stage_3) for each in found):
        raise DamagedError(f"The files in {where} are of different stages or numbers of ranks, so of different runs.")
    partitions.require_one_step(found, folder)
    if not listed:
        raise UnsupportedError(f"{where} has no param_shapes in its model_states, so it is from before DeepSpeed 0.6.")
    return "deepspeed-zero", partitions.cut(partitions.shapes_of(listed), found, where)


def _compare_with_model_file(masters: Tensors, working: Tensors, folder: TagFolder, notes: Notes) -> None:
    agreeing, others = partitions.compare_ranks(masters, working)
    advice = f"For the weights that the model had when it was saved, pass {folder.models[0]} as SRC."
    if agreeing and others:
        raise DamagedError(
            f"The fp32 weights of {rank_list(others)} in {folder.candidate} are not those of its model file, so the "
            f"files are from different runs or steps. {advice}",
            Code.MIXED_RANKS,
        )
    if others:
        notes.report(
            Code.MASTER_WEIGHTS,
            f"The fp32 weights in {folder.candidate} are not those of its model file: the optimizer's files are "
            "older, or other weights such as an average were swapped in.",
            advice,
        )


def _universal(folder: Place, name: str, shape: Shape) -> LazyTensor:
    place = folder / contained(name, folder.parent) / "fp32.pt"
    if not place.is_file():
        raise DamagedError(
            f"The universal checkpoint is incomplete: {place} is missing. Run ds_to_universal again.", Code.INCOMPLETE
        )
    source = open_torch_file(place.open())
    tensor = plain_tensor(source.root["param"] if isinstance(source.root, dict) else source.root, source, name)
    # From stage 3 it is flat, and may be padded.
    if tensor.shape != shape and (len(tensor.shape) != 1 or tensor.numel < math.prod(shape)):
        tensor.spot_check()
        raise DamagedError(f"{place} has the shape {list(tensor.shape)}, where param_shapes has {list(shape)}.")
    return views.reshape(tensor, shape)


def _frozen(model: StateFile, folder: TagFolder) -> Tensors:
    """At stage 3 every rank's model file has a fragment of each. At the others they are whole in `module`."""
    shapes = model.fields.get("frozen_param_shapes")
    if not (folder.is_stage_3 and shapes):
        return {}
    world = len(folder.optimizers) or model.fields["dp_world_size"]
    fragments: dict[str, list[LazyTensor]] = {name: [] for name in shapes}
    for place in folder.require(folder.models, world, "model"):
        file = model if place is model.place else StateFile(place)
        for name, record in file.fields["frozen_param_fragments"].items():
            fragment = file.tensor(record, name)
            if isinstance(fragment, Stored) and isinstance(first := next(iter(fragments[name]), None), Stored):
                fragment.share_with(first)
            fragments[name].append(fragment)
    return {name: partitions.joined(name, naturals(shape), fragments[name]) for name, shape in shapes.items()}


def _completed(parameters: Tensors, stored: Tensors, model: StateFile, *, is_partitioned: bool) -> Tensors:
    """With the buffers and the ties, in the order of `module`. An alias gets its owner's values, not rounded ones."""
    shared = model.fields.get("shared_params") or {}
    pairs = shared.items() if isinstance(shared, dict) else shared
    owners = {str.__str__(alias): str.__str__(owner) for alias, owner in pairs}
    if not is_partitioned:  # Before 0.9.2, only a shared storage shows a tie.
        by_storage = {storage_key(stored[name]): name for name in parameters if name in stored}
        owners |= {name: by_storage[storage_key(t)] for name, t in stored.items() if storage_key(t) in by_storage}
    aliases = {alias: parameters[owner] for alias, owner in owners.items() if owner in parameters}
    buffers = set(map(str.__str__, model.fields.get("buffer_names") or ()))
    # At stage 3 a parameter in `module` is an empty placeholder.
    whole = {name: tensor for name, tensor in stored.items() if tensor.numel or name in buffers or not is_partitioned}
    tensors = whole | aliases | parameters
    return {name: tensors[name] for name in dict.fromkeys([*stored, *tensors]) if name in tensors}


DEEPSPEED = Format(
    "deepspeed",
    _claim,
    _read,
    narrowed=_narrowed,
    pointers=("latest", "latest_universal"),
    owns_subfolder=lambda name: name == files.UNIVERSAL_FOLDER,
    read_optimizer=moments.read,
)
