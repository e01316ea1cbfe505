"""What the names of a candidate's files and folders suggest about it."""

import re

from fsdpconv.readers.format import Candidate
from fsdpconv.readers.subtrees import OPTIMIZER
from fsdpconv.regexes import regex

# optimizer_0, rng_state_*.pth, training_args.bin, meta.pt
_TRAINING_STATE = regex(
    r"(^|[_.-])(optim|optimizers?|schedulers?|rng|random_states?|extra_state|training_args|scaler|sampler|"
    r"data_?loader|custom_checkpoint|dl_state_dict|(pre|post)processor)([_.0-9*-]|$)|^(meta|common|data|data_\*|data_state|train_params|spk_dict)\.pt$",
    re.IGNORECASE,
)
# checkpoint-500, global_step_10, or a bare number
_STEP = regex(r"(checkpoint|ckpt|step|epoch|iter|iteration|^)[-_=]?[0-9]+", re.IGNORECASE)
# model.safetensors, pytorch_model-*-of-00003.bin, consolidated.00.pth
_CONSOLIDATED = regex(
    r"((diffusion_)?pytorch_|adapter_|full_)?model(_fsdp|_state_dict)?(-\*[-of0-9]*)?\.\w+|consolidated\b.*"
)
# Other forms of the weights that lie beside them: diffusers' variants, and its spelling of an adapter.
_BY_PRODUCT = regex(r"diffusion_pytorch_model\.(b?fp?16|non_ema)\b.*|pytorch_lora_weights\.safetensors")


def names_a_step(name: str) -> bool:
    return _STEP.search(name) is not None


def step_names(candidate: Candidate) -> tuple[str, ...]:
    """The names below SRC that may tell this candidate's step from another's."""
    return tuple(name for name in (*candidate.subpath, candidate.pattern) if names_a_step(name))


def is_named_as_state(candidate: Candidate) -> bool:
    """Whether it is named as optimizer, scheduler or RNG state is. A file that the user pointed at never is."""
    if candidate.named:
        return False
    own_names = candidate.subpath[-1:] if candidate.whole_folder else [candidate.pattern]
    return any(_TRAINING_STATE.search(name) and "model" not in name for name in own_names)


def is_named_as_optimizer(candidate: Candidate) -> bool:
    own_name = candidate.folders[0].name if candidate.whole_folder else candidate.pattern
    return is_named_as_state(candidate) and OPTIMIZER.search(re.sub(r"\W", "_", own_name)) is not None


def is_named_as_consolidated(candidate: Candidate) -> bool:
    """Whether it has one of the names that trainers give to a gathered copy of the weights."""
    return _CONSOLIDATED.fullmatch(candidate.pattern) is not None


def is_named_as_by_product(candidate: Candidate) -> bool:
    return not candidate.named and _BY_PRODUCT.fullmatch(candidate.pattern) is not None
