"""An adapter's tensors as PEFT saves them."""

from collections.abc import Collection

from fsdpconv.lora.model import AdaptedModel
from fsdpconv.lora.settings import Settings
from fsdpconv.lora.split import TOKENS, PeftTensors, is_of_vocabulary
from fsdpconv.model import roles
from fsdpconv.model.config import Config
from fsdpconv.tensors.computed import Cast
from fsdpconv.tensors.dtypes import BF16, F16, F32
from fsdpconv.tensors.lazy import LazyTensor, Tensors
from fsdpconv.tensors.stored import files_behind

_SAMPLE_ELEMENTS = 1 << 12


def adapter_tensors(
    peft: PeftTensors, settings: Settings, model: AdaptedModel | None, whole: Collection[str]
) -> Tensors:
    """`whole` names the base weights that go along. The names lack PEFT's prefix, and still have any wrapper's."""
    tensors = {f"{target.path}.{part}": tensor for target in peft.targets for part, tensor in target.factors.items()}
    tensors |= {peft.base_paths.get(name, name): peft.base[name] for name in whole}
    for module, rows in peft.tokens.items():
        # A tied head shares the embedding's rows, and PEFT saves them once.
        is_tied_copy = (
            model
            and f"{module}.weight" == model.head
            and isinstance(settings.fields.get("trainable_token_indices"), list)
        )
        if settings.token_indices(module) is not None and not is_tied_copy:
            tensors[f"{module}.{TOKENS}"] = rows
    return tensors | peft.saved


def declared_base_weights(
    peft: PeftTensors, settings: Settings, model: AdaptedModel | None, config: Config | None
) -> list[str]:
    """The base weights that PEFT itself would save with the adapter."""
    if not peft.holds_base:
        return list(peft.base)
    bias, vocabulary = settings.fields.get("bias"), _vocabulary_tensors(peft, model)
    embedding = model.embedding if model else roles.main_embedding(peft.base)
    stated = config and config.number("vocab_size")
    is_resized = embedding in peft.base and stated not in (None, peft.base[str(embedding)].shape[0])
    names = []
    for name in peft.base:
        module, _, leaf = name.rpartition(".")
        is_targeted = module in peft.adapted_modules
        is_trained_bias = leaf == "bias" and (bias == "all" or (bias == "lora_only" and is_targeted))
        if is_trained_bias or (f"{module}.weight" in vocabulary and (is_targeted or is_resized)):
            names.append(name)
    return [name for name in names if name not in peft.saved]


def _vocabulary_tensors(peft: PeftTensors, model: AdaptedModel | None) -> set[str]:
    if model and model.embedding:
        return {model.embedding, model.head or model.embedding}
    return set(filter(is_of_vocabulary, peft.base)) if roles.main_embedding(peft.base) else set()


def unlike_base(own: Tensors, base: Tensors) -> list[str]:
    """The weights that are not the base model's. A remote matrix is not worth a request."""
    names = []
    for name, tensor in own.items():
        other = base.get(name)
        if other is None or other.shape != tensor.shape:
            names.append(name)
        elif len(tensor.shape) < 2 or not any(file.remote for file in files_behind(other)):
            # Training changes a layer everywhere, but an embedding perhaps in a few rows, and a stack in a few experts.
            step = tensor.numel // tensor.shape[0] if len(tensor.shape) == 3 and tensor.numel else tensor.numel or 1
            samples = [(start, min(step, _SAMPLE_ELEMENTS)) for start in range(0, tensor.numel, step)]
            spans = tensor.spans() if is_of_vocabulary(name) else samples
            names += [] if all(_are_alike(tensor, other, span) for span in spans) else [name]
    return names


def _are_alike(first: LazyTensor, second: LazyTensor, span: tuple[int, int]) -> bool:
    """A run may have loaded the base model in another dtype, and saved it in a third."""
    if first.dtype is second.dtype and first.read(*span) == second.read(*span):
        return True
    if not (first.dtype.castable and second.dtype.castable):
        return first.dtype is not second.dtype
    ours = Cast(first, F32).read(*span)
    return any(ours == Cast(Cast(second, dtype), F32).read(*span) for dtype in (F32, BF16, F16))
