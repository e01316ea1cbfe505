"""An adapter brings no model and no config, so those of --model must be the ones that it was trained on."""

import re
from typing import Any

from fsdpconv import jsonfile
from fsdpconv.codes import Code
from fsdpconv.job import Job
from fsdpconv.lora.base_weights import packed_tensors
from fsdpconv.lora.merge import Lora
from fsdpconv.lora.model import AdaptedModel
from fsdpconv.model import roles
from fsdpconv.model.config import Config
from fsdpconv.problems import Problem
from fsdpconv.quantization.detection import is_quantization_state
from fsdpconv.regexes import regex
from fsdpconv.tensors.lazy import Tensors
from fsdpconv.text import some

# The fields that change a model's outputs. Others, such as dropout or the vocabulary's size, may differ in training.
_DECISIVE = regex(
    r"eps(ilon)?$|_act$|activation(_function)?$|sliding_window|softcap|multiplier|experts_per_tok"
    r"|^(num_hidden_layers|hidden_size|intermediate_size|num_attention_heads|(attention|mlp)_bias)$"
)
_MERGE = "Check --model, or use --lora merge."


def other_base(config: Config | None, lora: Lora, model: AdaptedModel, left_out: Tensors, job: Job) -> Problem | None:
    if config and job.base_config:
        trained, stated = _settings(config), _settings(job.base_config)
        for field in sorted(trained.keys() & stated.keys()):
            if trained[field] != stated[field]:
                message = (
                    f"The run had {field}={jsonfile.inline(trained[field])}, but {job.options.model} has "
                    f"{jsonfile.inline(stated[field])}, and an adapter cannot change that."
                )
                return Problem(Code.ADAPTER_BASE, message, _MERGE)
    if lora.tensors.holds_base:
        return _other_layers(lora, model, is_partial=bool(left_out))
    return None if left_out else _lost_head(lora, model, job)


def _settings(config: Config) -> dict[str, Any]:
    """With RoPE in one form, whether transformers 4 or 5 saved it."""
    text = config.text
    settings = {name: value for name, value in text.items() if _DECISIVE.search(name) and value is not None}
    if text.get("use_sliding_window") is False:
        settings.pop("sliding_window", None)
    rope = text.get("rope_scaling") or text.get("rope_parameters") or {}
    if isinstance(rope, dict) and (theta := rope.get("rope_theta") or text.get("rope_theta")):
        settings |= {"rope_theta": theta, "RoPE's factor": rope.get("factor", 1)}
    return settings


def _other_layers(lora: Lora, model: AdaptedModel, *, is_partial: bool) -> Problem | None:
    """For a checkpoint that holds the base weights."""
    peft, packed = lora.tensors, packed_tensors(lora.tensors)
    own = [name for name in (*peft.base, *peft.saved) if roles.layer_of(name) is not None]
    extra = [
        name
        for name in own
        if name not in model.shapes and name not in packed and not is_quantization_state(name)
        if name.endswith((".weight", ".bias")) and not roles.is_buffer(name) and lora.settings.is_inside(name)
    ]
    depths = [max(roles.layer_of(name) or 0 for name in names) for names in (own or [""], model.shapes)]
    if extra:
        message = (
            f"The adapter was trained on a model with {some(extra, 3)}, which {model.architecture.name} lacks here."
        )
    elif depths[0] < depths[1] and not is_partial and not _has_several_stacks(model):
        message = f"The adapter was trained on a model of {depths[0] + 1} layers, and the config has {depths[1] + 1}."
    else:
        return None
    return Problem(Code.ADAPTER_BASE, message, _MERGE, tuple(extra))


def _has_several_stacks(model: AdaptedModel) -> bool:
    """A checkpoint may then be of one tower alone."""
    return len({re.split(r"\.[0-9]+\.", name)[0] for name in model.shapes if roles.layer_of(name) is not None}) > 1


def _lost_head(lora: Lora, model: AdaptedModel, job: Job) -> Problem | None:
    """A task's class may add layers to the base's that PEFT does not save, such as a pooler. They were random."""
    base, config = job.base_tensors(), job.base_config
    if not (base and config and config.class_name not in ("", model.architecture.name) and model.task):
        return None
    held = {name.rpartition(".")[0] for name in (*model.renamed(base), *lora.tensors.base, *lora.tensors.saved)}
    held |= {name.rpartition(".")[0] for group in model.tied_groups for name in group}
    lost = [name for name in model.parameters if roles.layer_of(name) is None and name.rpartition(".")[0] not in held]
    if not lost:
        return None
    message = f"Neither the adapter nor {job.options.model} has {some(lost, 3)} of {model.architecture.name}."
    return Problem(Code.MISSING, message, "Convert a checkpoint that holds the whole model.", tuple(lost))
