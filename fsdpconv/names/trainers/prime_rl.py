"""prime-rl's mixtures, which have transformers' names around torchtitan's experts. DeepSpeed's AutoEP has those too."""

from typing import Any

from fsdpconv.model.config import Config
from fsdpconv.names.ops import Expect, Unstack
from fsdpconv.names.rules import Rule, rule
from fsdpconv.names.saved_files import SavedFiles, is_plain
from fsdpconv.names.settings import Pair, report_differences, unsupported
from fsdpconv.names.trainer import SavedRun, Trainer, layers
from fsdpconv.regexes import regex
from fsdpconv.tensors.lazy import LazyTensor

_PROJECTIONS = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
_WITH_BIAS = ("glm4_moe", "deepseek_v3")
_MODEL_TYPES = ("mixtral", "qwen2_moe", "qwen3_moe", *_WITH_BIAS)
_BIAS, _COUNTER = "mlp.expert_bias", ".mlp.tokens_per_expert"
# AutoEP gives its router a second name, that of the module which it replaces.
_ROUTER_AGAIN = (".mlp.gate.gate.weight", ".mlp.gate.e_score_correction_bias")
_ROUTER_FIELDS = {
    "top_k": "num_experts_per_tok",
    "route_norm": "norm_topk_prob",
    "route_scale": "routed_scaling_factor",
    "routed_scaling_factor": "routed_scaling_factor",
    "num_expert_groups": "n_group",
    "num_limited_groups": "topk_group",
}


def _rules(run: SavedRun) -> list[Rule]:
    model_type, width = run.config.model_type, run.config.number("hidden_size") or -1
    layer = [rule("mlp.router.gate.weight", "mlp.gate.weight")]
    for stored, published in _PROJECTIONS.items():
        expect = Expect((-1, width, -1) if stored == "w2" else (-1, -1, width))
        name = (
            f"block_sparse_moe.experts.{{expert}}.{stored}"
            if model_type == "mixtral"
            else f"mlp.experts.{{expert}}.{published}"
        )
        layer += [
            rule(f"mlp.experts.{stored}", f"{name}.weight", expect, Unstack()),
            rule(f"mlp.experts.{stored}.{{expert}}", f"{name}.weight"),
            rule(f"mlp.shared_expert.{stored}", f"mlp.shared_experts.{published}.weight"),
        ]
    if model_type == "qwen2_moe":
        layer += [rule(f"mlp.shared_experts{end}", f"mlp.shared_expert{end}") for end in (".*", "_gate.weight")]
    if model_type in _WITH_BIAS:
        names = (_BIAS, "mlp.router.e_score_correction_bias")
        layer += [rule(name, "mlp.gate.e_score_correction_bias") for name in names]
    return [*layers("model.layers", layer), rule("*", "*")]


def _auto_ep_settings(files: SavedFiles) -> dict[str, Any]:
    """Those that override the model's own."""
    stored = files.checkpoint.values.get(("expert_parallel",))
    fields = stored.load() if stored else None
    items = fields.items() if isinstance(fields, dict) else ()
    return {name: value for name, value in items if is_plain(value) and value not in (None, "auto")}


def _auto_ep_rules(run: SavedRun) -> list[Rule]:
    settings, fields, model_type = dict(run.settings), run.config.fields, run.config.model_type
    if settings.get("route_scale") == 1:  # Its default, which leaves the model's own.
        del settings["route_scale"]
    fixed = {"score_func": "sigmoid" if model_type in _WITH_BIAS else "softmax", "score_apply": "post"}
    fixed |= {"expert_activation": "swiglu"}
    for name in settings.keys() & fixed.keys():
        if settings[name] != fixed[name]:
            raise unsupported(name, settings[name])
    for name in settings.keys() & _ROUTER_FIELDS.keys():
        field = _ROUTER_FIELDS[name]
        if field in fields:
            report_differences([Pair(name, settings[name], field, fields[field])], run)
        elif settings[name] != 1:  # Without such a field, a router has one group and no scale, and normalises.
            raise unsupported(name, settings[name])
    return _rules(run)


def _is_redundant(name: str, tensor: LazyTensor, config: Config) -> bool:
    return name.endswith(_COUNTER)


PRIME_RL = Trainer(
    "prime-rl",
    regex(r"model\.layers\.\d+\.mlp\.router\.gate\.weight"),
    _MODEL_TYPES,
    _rules,
    # Some models, such as AFMoE, are published with such a router.
    confirms=lambda tensor, config: config is not None and config.model_type in _MODEL_TYPES,
    is_redundant=_is_redundant,
)
AUTO_EP = PRIME_RL._replace(
    name="AutoEP",
    rules=_auto_ep_rules,
    settings=_auto_ep_settings,
    is_redundant=lambda name, tensor, config: name.endswith((_COUNTER, *_ROUTER_AGAIN)),
    saved=lambda files: files.checkpoint.format == "deepspeed-moe",
    shares_names=lambda other, *_, has_saved: other is PRIME_RL and has_saved,
)
