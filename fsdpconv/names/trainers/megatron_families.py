"""The model types that Megatron's names are mapped to, and how each differs from Llama."""

from typing import Any, NamedTuple

from fsdpconv.model.config import Config


class Family(NamedTuple):
    name: str = ""
    router: dict[str, Any] | None = None
    """For a mixture, the fields of its router with transformers' defaults. What it has no field for is fixed."""
    scoring: str = "softmax"
    shared_expert: str = ""
    has_latent_attention: bool = False
    has_gated_delta: bool = False
    """Whether some layers have a gated delta net. The attention of the others then has an output gate."""
    has_norms_less_one: bool = False
    """Whether each norm multiplies by one plus its weight."""
    predicts_in: str = ""
    """Where its prediction layers are published: after the `layers`, or in `mtp`."""


_UNNORMED, _NORMED = {"norm_topk_prob": False}, {"norm_topk_prob": True}
_DEEPSEEK = Family(
    router=_NORMED | {"routed_scaling_factor": 2.5, "n_group": 8, "topk_group": 4},
    scoring="sigmoid",
    shared_expert="shared_experts",
    has_latent_attention=True,
    predicts_in="layers",
)
_QWEN3_5 = Family(has_gated_delta=True, has_norms_less_one=True, predicts_in="mtp")
FAMILIES = {
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3", "qwen2_5_vl_text", "qwen3_vl_text"), Family()),
    **dict.fromkeys(("gemma2", "gemma3_text"), Family(has_norms_less_one=True)),
    **dict.fromkeys(("mixtral", "gpt_oss", "qwen3_vl_moe_text"), Family(router={})),
    "qwen2_moe": Family(router=_UNNORMED, shared_expert="shared_expert"),
    "qwen3_moe": Family(router=_UNNORMED),
    **dict.fromkeys(("deepseek_v3", "kimi_k2"), _DEEPSEEK),
    "glm4_moe": _DEEPSEEK._replace(
        router=_NORMED | {"routed_scaling_factor": 1.0, "n_group": 1, "topk_group": 1}, has_latent_attention=False
    ),
    "qwen3_next": _QWEN3_5._replace(router=_NORMED, shared_expert="shared_expert"),
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe_text": _QWEN3_5._replace(router={}, shared_expert="shared_expert"),
}
MULTIMODAL = tuple(name.removesuffix("_text") for name in FAMILIES if name.endswith("_text"))


def family_of(config: Config) -> Family:
    """Its name is the model type, without `_text`."""
    name = config.model_type.removesuffix("_text")
    return (FAMILIES.get(name) or FAMILIES[f"{name}_text"])._replace(name=name)
