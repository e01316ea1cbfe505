"""Extracts an adapter from a checkpoint, with the tensors that PEFT needs to load it."""

from collections.abc import Collection
from dataclasses import replace

from fsdpconv.codes import Code
from fsdpconv.errors import AmbiguousError
from fsdpconv.job import Job
from fsdpconv.lora import placement
from fsdpconv.lora.base_weights import packed_tensors
from fsdpconv.lora.merge import Lora
from fsdpconv.lora.model import AdaptedModel
from fsdpconv.lora.settings import Settings
from fsdpconv.lora.split import PREFIX, TOKENS, PeftTensors, Target, is_of_vocabulary
from fsdpconv.model import roles
from fsdpconv.model.config import Config
from fsdpconv.tensors.computed import Cast
from fsdpconv.tensors.dtypes import BF16, F16, F32
from fsdpconv.tensors.lazy import LazyTensor, Tensors
from fsdpconv.tensors.stored import files_behind
from fsdpconv.text import some
from fsdpconv.weights import Kind, Weights

_SAMPLE_ELEMENTS = 1 << 12
# The options that come with tensors of their own, by how those are named.
_OPTIONS_BY_FACTOR = {
    "lora_diag": "kasa_config",
    "lora_velora": "velora_config",
    "lora_monteclora": "monteclora_config",
}
# PEFT repeats these when it loads the adapter, and so changes the base as training did.
_REPEATABLE_INITS = ("pissa", "olora", "loftq")


def extract_adapter(weights: Weights, lora: Lora, job: Job) -> Weights:
    peft, settings, model, _ = lora
    is_one_model = model is not None and model.modules.issuperset(peft.adapted_modules)
    if len(peft.wrappers) > 1 and not is_one_model:
        first = min(peft.wrappers)
        raise AmbiguousError(
            f"The checkpoint holds adapters under {some(sorted(peft.wrappers))}. Leave one, by excluding the others "
            f"as with --exclude '{first}.*'."
        )
    _require_settings(lora)
    whole = _declared_base_weights(peft, settings, model, weights.config)
    changed = _changed_in_training(lora, set(whole), job)
    if changed and job.base:
        weights = weights.with_fingerprint(job.base.identity())
    tensors = _adapter_tensors(peft, settings, model, [*whole, *changed])
    stored_names = {tensor: name for name, tensor in weights.tensors.items()}
    adapter = {PREFIX + settings.own(name): tensor for name, tensor in tensors.items() if settings.is_inside(name)}
    if outside := [name for name in (*peft.base, *tensors) if not settings.is_inside(name)]:
        job.notes.report(
            Code.OUTSIDE_MODEL,
            f"Left out {some(dict.fromkeys(outside))}, outside the adapted model '{settings.wrapper}'.",
        )
    origins = {name: (name, stored_names[tensor]) for name, tensor in adapter.items()}
    return replace(weights, tensors=adapter, origins=origins, kind=Kind.ADAPTER)


def _require_settings(lora: Lora) -> None:
    """Some adapters cannot be described from their tensors."""
    settings = lora.settings
    for target in lora.tensors.targets:
        if is_on_parameter(target, lora) and not settings.is_complete:
            raise placement.needs_target_parameters(target.name)
        for factor in target.factors:
            option = next((option for name, option in _OPTIONS_BY_FACTOR.items() if factor.startswith(name)), None)
            if option and not settings.fields.get(option):
                raise AmbiguousError(f"{target.name} has {factor}. Pass the config with its {option} as --lora-config.")


def is_on_parameter(target: Target, lora: Lora) -> bool:
    peft, settings, model, _ = lora
    weight = f"{target.name}.weight"
    if len(peft.adapted_modules[target.name]) > 1 or settings.lists("target_parameters", weight):
        return True
    if model and target.name in model.modules:
        return placement.weight_of(target.name, model.shapes) is None
    return target.name.endswith(".experts")


def _changed_in_training(lora: Lora, saved_anyway: set[str], job: Job) -> list[str]:
    """The weights that the config calls frozen, but that the base model does not have so. The adapter needs them."""
    peft, settings, model, _ = lora
    init = settings.altering_init
    if init and init.lower() not in _REPEATABLE_INITS:
        job.notes.report(
            Code.ADAPTER_BASE,
            f"init_lora_weights={init} changed the base weights in a way that PEFT cannot repeat, so this adapter is "
            "right only on those changed weights.",
            "If the checkpoint holds them, --lora merge gives a whole model.",
        )
    if init or settings.fields.get("kasa_config") or settings.fields.get("layer_replication") or not peft.holds_base:
        return []
    base = job.base_tensors()
    if not (base and model and job.reads_weights):
        if not settings.is_complete and any(name.endswith(".bias") for name in peft.base):
            remedy = "With --model or --lora-config, trained ones would be kept."
            job.notes.report(Code.UNCHECKED, "Biases were taken for frozen.", remedy)
        return []
    spared = saved_anyway | peft.saved.keys() | packed_tensors(peft)
    # PEFT merges into nn.MultiheadAttention for each step and takes that out again, which leaves rounding errors.
    fused = tuple(name.removesuffix("in_proj_weight") for name in peft.base_paths if name.endswith("in_proj_weight"))
    spared |= {name for name in peft.base_paths if name.startswith(fused) and name.endswith("weight")}
    spared |= {name for group in model.tied_groups for name in group[1:]}
    frozen = {name: tensor for name, tensor in peft.base.items() if name not in spared and name in model.shapes}
    renamed = model.renamed(base)
    for group in model.tied_groups:
        if held := [renamed[name] for name in group if name in renamed]:
            renamed.setdefault(group[0], held[0])
    changed = [name for name in _unlike_base(frozen, renamed) if name in renamed or not roles.is_buffer(name)]
    return _worth_saving(changed, lora, job)


def _worth_saving(changed: list[str], lora: Lora, job: Job) -> list[str]:
    """An adapted weight that differs shows another base model, and saving those would make the adapter a whole one."""
    peft = lora.tensors
    adapted = [n for n in changed if n.rpartition(".")[0] in peft.adapted_modules and not n.endswith(".bias")]
    if adapted:
        job.notes.report(
            Code.ADAPTER_BASE,
            f"The adapter was trained on other weights than those of {job.options.model}, such as {adapted[0]}, so it "
            "gives other outputs there.",
            "Check --model. After PiSSA, pass --lora-config; or use --lora merge.",
            adapted,
        )
        return []
    if changed:
        job.notes.tell(f"Kept {some(changed, 3)} in the adapter, since {job.options.model} does not have them so.")
    return changed


def _adapter_tensors(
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


def _declared_base_weights(
    peft: PeftTensors, settings: Settings, model: AdaptedModel | None, config: Config | None
) -> list[str]:
    """The base weights that PEFT itself would save with the adapter."""
    if not peft.holds_base:
        return list(peft.base)
    vocabulary = _vocabulary_tensors(peft, model)
    embedding = model.embedding if model else roles.main_embedding(peft.base)
    stated = config and config.number("vocab_size")
    is_resized = embedding in peft.base and stated not in (None, peft.base[str(embedding)].shape[0])
    names = []
    for name in peft.base:
        module, _, leaf = name.rpartition(".")
        is_targeted = module in peft.adapted_modules
        is_trained_bias = leaf == "bias" and settings.trains_bias(is_adapted=is_targeted)
        if is_trained_bias or (f"{module}.weight" in vocabulary and (is_targeted or is_resized)):
            names.append(name)
    return [name for name in names if name not in peft.saved]


def _vocabulary_tensors(peft: PeftTensors, model: AdaptedModel | None) -> set[str]:
    if model and model.embedding:
        return {model.embedding, model.head or model.embedding}
    return set(filter(is_of_vocabulary, peft.base)) if roles.main_embedding(peft.base) else set()


def _unlike_base(own: Tensors, base: Tensors) -> list[str]:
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
