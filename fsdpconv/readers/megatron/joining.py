"""Puts the ranks' state dicts together, as the torch_dist format would have recorded them.

A rank's file has bare tensors. It numbers its own layers and experts from zero, and only a tensor's name tells the
axis that it was cut along.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from fsdpconv.codes import Code
from fsdpconv.errors import DamagedError, UnsupportedError
from fsdpconv.readers.series.rank_file import RankFile
from fsdpconv.readers.slices import join_sections
from fsdpconv.readers.wrappers import unwrapped
from fsdpconv.regexes import regex
from fsdpconv.tensors import views
from fsdpconv.tensors.assembled import concatenate
from fsdpconv.tensors.copies import CopyKind, one_or_copies
from fsdpconv.tensors.lazy import LazyTensor, Tensors, Unreadable

# With a virtual pipeline, a rank has several chunks of the model.
_CHUNK = regex(r"model([0-9]{0,4})")
_LAYER = regex(r"(.*?(?:decoder|mtp)\.layers\.)([0-9]+)(\..*)")
_EXPERT = regex(r"(.*\.experts\.)(?:local_experts\.([0-9]+)\.(.+)|(linear_fc[12]\.(?:weight|bias))([0-9]+))")
_BY_ROWS = regex(
    r"(word_embeddings|output_layer|eh_proj|linear_(qkv|q_proj|q_up_proj|kv_up_proj|fc1))\.(weight|bias)$"
    r"|self_attention\.(A_log|dt_bias|core_attention\.softmax_offset)$"
)
_BY_COLUMNS = regex(r"(linear_proj|linear_fc2|self_attention\.out_proj)\.weight$")
_DOWN = regex(r"linear_(q|kv)_down_proj\.weight$")
_GATED_DELTA = regex(r"self_attention\.(in_proj|conv1d)\.weight$")
# These are transformers' own modules, whole on every rank, whatever their names.
_WHOLE_TOWER = ("visual.", "vision_tower.")

Slices = list[tuple[int, LazyTensor]]
"""One for each tensor-parallel rank, with the number of its file."""


class Rank(NamedTuple):
    stage: int
    experts: int
    slice: int


def join_ranks(files: Mapping[Rank, RankFile], arguments: Mapping[str, Any]) -> Tensors:
    """`files` are in the order of their ranks."""
    found: dict[str, dict[int, Slices]] = defaultdict(lambda: defaultdict(list))
    for number, rank, name, tensor in _with_global_names(files, arguments):
        found[name][rank.slice].append((number, tensor))
    if arguments.get("untie_embeddings_and_output_weights") is False:  # The last stage's head is then a replica.
        for head in [name for name in found if name.endswith("output_layer.weight")]:
            embedding = found.get(head.replace("output_layer", "embedding.word_embeddings"), {})
            if embedding and all(each.shape == embedding[0][0][1].shape for _, each in found[head][0]):
                for number, copies in found.pop(head).items():
                    embedding[number] += copies
    width = 1 + max(rank.slice for rank in files)

    tensors: Tensors = {}
    for name, by_slice in found.items():
        if len(by_slice) < width:
            raise _of_different_runs(f"only some tensor-parallel ranks have {name}")
        # Other stages have the embedding too, and other expert-parallel ranks have all that is no expert.
        slices = [(copies[0][0], one_or_copies(copies, CopyKind.REPLICAS)) for copies in by_slice.values()]
        first = slices[0][1]
        if unreadable := next((each for _, each in slices if isinstance(each, Unreadable)), None):
            tensors[name] = unreadable
        elif any(each.shape != first.shape for _, each in slices):
            raise _of_different_runs(f"the slices of {name} have different shapes")
        elif width > 1 and re.search(r"\.(lora_|adapter\.)", name):
            raise UnsupportedError(
                "LoRA in Megatron's per-rank files is read only without tensor parallelism. Load it in the training "
                "job, and save it with the torch_dist format."
            )
        elif match := _GATED_DELTA.search(name):
            sizes = gated_delta_sizes(arguments, with_gates=match[1] == "in_proj")
            parts = join_sections(name, slices, list(sizes.values()))
            tensors |= {f"{name}.{part}": tensor for part, tensor in zip(sizes, parts, strict=True)}
        elif width == 1 or name.startswith(_WHOLE_TOWER) or _is_whole(name, first, arguments):
            everywhere = sorted((copy for copies in by_slice.values() for copy in copies), key=lambda copy: copy[0])
            tensors[name] = one_or_copies(everywhere, CopyKind.REPLICAS)
        elif _is_gated(name, first, found):  # Each rank has its share of the gate's rows, and then that of up's.
            tensors[name] = concatenate(name, [(None, half) for half in join_sections(name, slices, [1, 1])])
        else:
            tensors[name] = concatenate(name, slices, axis=1 if _BY_COLUMNS.search(name) else 0)
    return tensors


def gated_delta_sizes(settings: Mapping[str, Any], *, with_gates: bool) -> dict[str, int]:
    """The rows of each part of a gated delta net's input projection, or without the gates of its convolution."""
    heads = settings["linear_num_value_heads"]
    keys, values = (
        settings["linear_num_key_heads"] * settings["linear_key_head_dim"],
        heads * settings["linear_value_head_dim"],
    )
    sizes = {"query": keys, "key": keys, "value": values}
    return sizes | {"z": values, "beta": heads, "alpha": heads} if with_gates else sizes


def _of_different_runs(sign: str) -> DamagedError:
    return DamagedError(f"Megatron's files are from different runs: {sign}. Use the files of one.", Code.MIXED_RANKS)


def _with_global_names(
    files: Mapping[Rank, RankFile], arguments: Mapping[str, Any]
) -> Iterator[tuple[int, Rank, str, LazyTensor]]:
    """The first chunk of every stage comes before the second chunk of any. Their numbers of layers may differ."""
    stages: dict[tuple[int, int], list[tuple[int, Rank, Tensors]]] = defaultdict(list)
    for number, (rank, file) in enumerate(files.items()):
        for chunk, tensors in _chunks(file).items():
            stages[chunk, rank.stage].append((number, rank, _with_global_experts(tensors, rank, arguments)))
    _require_in_order([members[0][2] for _, members in sorted(stages.items())])
    before: Counter[str] = Counter()
    for _, members in sorted(stages.items()):
        counts: Counter[str] = Counter()
        for number, rank, tensors in members:
            for name, tensor in tensors.items():
                if layer := _LAYER.fullmatch(name):
                    stack, own = layer[1], int(layer[2])
                    name, counts[stack] = f"{stack}{before[stack] + own}{layer[3]}", max(counts[stack], own + 1)
                yield number, rank, name, tensor
        before += counts


def _require_in_order(stages: list[Tensors]) -> None:
    """Only its folder's name says which stage a file is of."""
    starts, ends = (
        [number for number, names in enumerate(stages) if any(name.endswith(endings) for name in names)]
        for endings in (("word_embeddings.weight",), ("decoder.final_layernorm.weight", "decoder.final_norm.weight"))
    )
    after_the_end = (name for names in stages[ends[0] + 1 :] for name in names) if ends else ()
    if (starts and starts[0]) or any("decoder.layers." in name for name in after_the_end):
        raise DamagedError(
            "Megatron's pipeline stages are out of order, going by where the embedding and the last norm are. Give "
            "each mp_rank folder the name that it was saved under.",
            Code.MIXED_RANKS,
        )


def _chunks(file: RankFile) -> dict[int, Tensors]:
    chunks: dict[int, Tensors] = defaultdict(dict)
    for path, tensor in file.tensors.items():
        if (match := _CHUNK.fullmatch(str(path[0]))) and not str(path[-1]).endswith("_extra_state"):
            if len(path) > 2 or not isinstance(tensor, LazyTensor):
                raise UnsupportedError(
                    f"{file.place} holds one of Megatron's legacy models, which have other names than Megatron Core's "
                    "and are not read. Megatron's tools/checkpoint/convert.py turns it into one of those."
                )
            chunks[int(match[1] or 0)][str(path[-1])] = tensor
    return {chunk: unwrapped(tensors) for chunk, tensors in chunks.items()}


def _with_global_experts(tensors: Tensors, rank: Rank, arguments: Mapping[str, Any]) -> Tensors:
    """Each expert as a module of its own, however the rank has grouped its experts."""
    count = (arguments.get("num_experts") or 0) // (arguments.get("expert_model_parallel_size") or 1)
    first, renamed = rank.experts * count, Tensors()
    for name, tensor in tensors.items():
        if expert := _EXPERT.fullmatch(name):
            if not 0 <= (own := int(expert[2] or expert[5])) < count:
                raise _of_different_runs(f"{name} is none of the {count} experts that the arguments give each rank")
            renamed[f"{expert[1]}local_experts.{first + own}.{expert[3] or expert[4]}"] = tensor
        elif name.endswith((".experts.weight1", ".experts.weight2")):  # The old grouped GEMM's, as (expert, in, out).
            width = arguments["hidden_size"]
            inner = tensor.numel // (count * width)
            stack = views.reshape(tensor, (count, width, inner) if name[-1] == "1" else (count, inner, width))
            for own, weight in enumerate(views.unstack(views.transpose(stack, 1, 2))):
                renamed[f"{name.rpartition('.')[0]}.local_experts.{first + own}.linear_fc{name[-1]}.weight"] = weight
        else:
            renamed[name] = tensor
    return renamed


def _is_whole(name: str, tensor: LazyTensor, arguments: Mapping[str, Any]) -> bool:
    if down := _DOWN.search(name):  # Transformer Engine keeps these whole, and Megatron's own layers cut them.
        rotated = arguments["qk_pos_emb_head_dim"] if down[1] == "kv" else 0
        return bool(tensor.shape[0] == arguments[f"{down[1]}_lora_rank"] + rotated)
    return not (_BY_ROWS.search(name) or _BY_COLUMNS.search(name))


def _is_gated(name: str, tensor: LazyTensor, found: Mapping[str, Mapping[int, Slices]]) -> bool:
    """A gated MLP's first layer has twice the outputs that its second takes."""
    module, is_first, _ = name.rpartition("linear_fc1.")
    second = found.get(f"{module}linear_fc2.weight") if is_first else None
    return second is not None and tensor.shape[0] == 2 * second[0][0][1].shape[1]
