"""A model under the names of torchtitan 0.4."""

from fsdpconv.job import Job
from fsdpconv.names.trainers.torchtitan import TORCHTITAN
from fsdpconv.pipeline.results import Result
from fsdpconv.regexes import regex
from fsdpconv.tensors.computed import Zeros
from fsdpconv.tensors.dtypes import F32
from fsdpconv.tensors.lazy import Tensors
from fsdpconv.training import inversion

MODEL_TYPES = [name for name in TORCHTITAN.model_types if not name.startswith("llama4")]  # 0.4 has none.
# Each is how 0.4 spells a part of a name that earlier releases spelled otherwise.
_NEWEST = regex(
    r"lm_head|\.attention(?=\.)|qkv_linear\.wqkv|inner_attention|feed_forward|routed_experts(?=\.w)|expert_bias_E"
    r"|w(13|2)\.(weight|bias)"
)
_ROUTER = "router.gate.weight"


def torchtitan_weights(result: Result, job: Job) -> Tensors:
    config = inversion.config_for(TORCHTITAN, MODEL_TYPES, result)
    signs = [f"mtp_layers.{number}.enorm.weight" for number in inversion.later_layers(result, config)]
    signs += ["vision_encoder.pos_embed"] * any("visual." in name for name in result.tensors)
    table = inversion.inverse_table(TORCHTITAN, config, signs, lambda rule: len(_NEWEST.findall(rule.before[0])), job)
    tensors = inversion.translated(TORCHTITAN, table, result, config, job, keeps_ties=True)
    # A run that balances the experts' load has this bias in every router.
    for name in [name for name in tensors if name.endswith(_ROUTER)]:
        tensors.setdefault(f"{name.removesuffix(_ROUTER)}expert_bias_E", Zeros(F32, tensors[name].shape[:1]))
    return tensors
