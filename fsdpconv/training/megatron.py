"""A model as Megatron Core's GPTModel loads it from the torch_dist format."""

from collections import defaultdict
from itertools import product

from fsdpconv.job import Job
from fsdpconv.model import roles
from fsdpconv.names.rules import Rule
from fsdpconv.names.templates import folded
from fsdpconv.names.trainers.megatron import MEGATRON
from fsdpconv.names.trainers.megatron_families import FAMILIES, family_of
from fsdpconv.pipeline.results import Result
from fsdpconv.regexes import regex
from fsdpconv.tensors.lazy import Tensors
from fsdpconv.training import inversion

# Megatron's trainers differ in how they store a gated delta net and a tower, and no config says which is wanted.
MODEL_TYPES = [name for name, family in FAMILIES.items() if not family.has_gated_delta and "_vl" not in name]
_LINEAR = regex(r"(.*\.(linear_\w+|eh_proj))\.weight")


def megatron_state(result: Result, job: Job) -> dict[str, object]:
    config = inversion.config_for(MEGATRON, MODEL_TYPES, result)
    family = family_of(config)
    # A model with dense layers among its mixtures numbers its layers, and DeepSeek's kin are always built so.
    is_stacked = family.scoring != "sigmoid" and _has_one_kind_of_layer(result.tensors)

    def rank(rule: Rule) -> int:
        name = rule.before[0]
        is_fused_norm = "layer_norm_" in name and not ("linear_qkv" in name and family.has_latent_attention)
        return 2 * (("{n}" not in name) is is_stacked) + (is_fused_norm and "in_proj" not in name)

    signs = [f"mtp.layers.{number}.enorm.weight" for number in inversion.later_layers(result, config)]
    table = inversion.inverse_table(MEGATRON, config, signs, rank, job)
    tensors = inversion.translated(MEGATRON, table, result, config, job, keeps_ties=False)
    state: dict[str, object] = dict(tensors)
    # Here Transformer Engine's layers and Megatron's own ask for other names.
    if family.router is not None or family.has_norms_less_one:
        for (usual, twin), (name, tensor) in product(MEGATRON.twins, tensors.items()):
            if name.endswith(usual):
                state[name.removesuffix(usual) + twin] = tensor
    for name, tensor in tensors.items():
        if linear := _LINEAR.fullmatch(name):  # Its layers are loaded with an extra state each, though that is None.
            counts = tensor.shape[:-2] or (1,)
            for place in product(*map(range, counts)):
                shard = "_".join(".".join(map(str, numbers)) for numbers in (place, counts))
                state[f"{linear[1]}._extra_state/shard_{shard}"] = [None]
    return state


def _has_one_kind_of_layer(tensors: Tensors) -> bool:
    kinds = defaultdict(set)
    for name in tensors:
        kinds[roles.layer_of(name)].add(folded(name))
    return len({frozenset(names) for layer, names in kinds.items() if layer is not None}) == 1
