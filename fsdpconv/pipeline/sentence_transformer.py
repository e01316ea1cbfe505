"""The modules that sentence-transformers puts after a transformer, which the matcher must not see."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from fsdpconv.codes import Code
from fsdpconv.errors import AmbiguousError, DamagedError
from fsdpconv.job import Job
from fsdpconv.matching.matcher import several_models
from fsdpconv.model.sentence_transformer import MODULES, Module, SentenceTransformerFolder, find_sentence_transformer
from fsdpconv.names.patterns import match_all
from fsdpconv.tensors.lazy import Shape, Tensors
from fsdpconv.text import some
from fsdpconv.weights import Weights

# The transformer is `auto_model` before release 6, and `model` since.
_TRANSFORMER = r"((?:[^.0-9]+\.)*){}\.(auto_model|model|embedding)\."
_ADVICE = "Give --model the folder that SentenceTransformer.save() writes for the model that was trained."


class LaterModules(NamedTuple):
    encoder: SentenceTransformerFolder
    tensors: Tensors
    """Each is named by its module's folder, a slash, and its name there."""
    origins: Mapping[str, tuple[str, ...]]
    is_certain: bool
    """Whether the checkpoint itself is of such a model, and not only its base."""


def set_modules_aside(weights: Weights, job: Job) -> tuple[Weights, LaterModules | None]:
    encoder = find_sentence_transformer(job.folders)
    if job.options.names == "stored":
        return weights, None
    wrappers = _wrappers(weights.tensors, encoder.first.name if encoder else "0", job)
    if encoder and len(wrappers) > 1:
        raise several_models(wrapper.rstrip(".") for wrapper in wrappers)
    wrapper = wrappers[0] if wrappers else None
    if encoder is None:
        _object_to_undescribed(weights, wrapper, job)
        return weights, None
    encoder.refuse_nested_models()
    tensors: Tensors = {}
    origins: dict[str, tuple[str, ...]] = {}
    for module in encoder.later:
        start = f"{wrapper or ''}{module.name}."
        trained = {name.removeprefix(start): t for name, t in weights.tensors.items() if name.startswith(start)}
        own = _weights_of(module, trained, encoder, job, is_in_checkpoint=wrapper is not None)
        tensors |= {f"{module.path}/{name}": tensor for name, tensor in own.items()}
        origins |= {f"{module.path}/{name}": (start + name,) for name in trained}
    weights = weights.without({origin for (origin,) in origins.values()})
    if wrapper is not None and (unknown := _of_later_modules(weights.tensors, wrapper, encoder.first.name)):
        raise AmbiguousError(f"{MODULES} in {encoder.home.label} has no module for {some(unknown, 2)}. {_ADVICE}")
    if tensors.keys() - origins.keys() and job.base and not encoder.home.beside_checkpoint:
        weights = weights.with_fingerprint(job.base.identity())
    return weights, LaterModules(encoder, tensors, origins, wrapper is not None)


def bring_modules_back(weights: Weights, modules: LaterModules | None) -> tuple[Weights, LaterModules | None]:
    if modules is None:
        return weights, None
    config = weights.config
    is_new_class = config and config.fields.get("architectures") != config.original.get("architectures")
    if config and is_new_class and not config.class_name.endswith("Model") and not modules.is_certain:
        return weights, None  # A classifier that was only started from an embedding model.
    tensors, origins = weights.tensors | modules.tensors, {**weights.origins, **modules.origins}
    return replace(weights, tensors=tensors, origins=origins), modules


def _wrappers(tensors: Tensors, first: str, job: Job) -> list[str]:
    """What stands before the modules' names, in each model that the user has not left out."""
    pattern = re.compile(_TRANSFORMER.format(re.escape(first)))
    matches = {name: match for name in tensors if f"{first}." in name and (match := pattern.match(name))}
    included = match_all(job.options.include, matches)[0] or matches
    return sorted({matches[name][1] for name in included})


def _of_later_modules(tensors: Tensors, wrapper: str, first: str) -> list[str]:
    pattern = re.compile(rf"{re.escape(wrapper)}(?!{re.escape(first)}\.)[0-9]+\.")
    return [name for name in tensors if pattern.match(name)]


def _object_to_undescribed(weights: Weights, wrapper: str | None, job: Job) -> None:
    """`0.model.` alone may as well be any Sequential, which is no concern here unless the rest is a transformer."""
    starts = (f"{wrapper}0.auto_model.", f"{wrapper}0.model.")
    if wrapper is None or weights.config is None or not weights.config.model_type:
        return
    inner = [name for name in weights.tensors if name.startswith(starts)]
    if not inner or any(".classifier." in name or ".score." in name for name in inner):  # A CrossEncoder pools nothing.
        return
    problem = f"These are the tensors of a sentence-transformers model, but no {MODULES} describes its modules"
    later = _of_later_modules(weights.tensors, wrapper, "0")
    lost = f", and without {some(later, 2)}" if later else ""
    job.notes.report(
        Code.MODULES, f"{problem}, so it would load with mean pooling and no normalisation{lost}.", _ADVICE
    )


def _weights_of(
    module: Module, trained: Tensors, encoder: SentenceTransformerFolder, job: Job, *, is_in_checkpoint: bool
) -> Tensors:
    """The trained ones, once they are shown to fit the module; or else those in its folder."""
    where, saved = f"{module.path} in {encoder.home.label}", encoder.saved_weights(module)
    if not trained:
        if saved and not encoder.home.beside_checkpoint:
            message = f"The checkpoint has no weights for the {module.kind} module"
            if is_in_checkpoint and not job.options.fill_missing:
                remedy = f"If it was frozen and not saved, --fill-missing takes them from {where}."
                job.notes.report(Code.MODULES, f"{message}.", remedy)
            else:
                job.notes.tell(f"{message}, so it keeps those of {where}.")
        if not saved and module.kind == "Dense":
            raise DamagedError(f"Neither the checkpoint nor {where} has the weights of that module.")
        return saved
    shapes, wanted = ({name: tensor.shape for name, tensor in each.items()} for each in (trained, saved))
    wanted = wanted or _dense_shapes(module, encoder)
    if not module.may_have_weights or (wanted and shapes != wanted):
        found = some(f"{name} {list(shape)}" for name, shape in shapes.items())
        raise DamagedError(f"The checkpoint's module {module.name} has {found}, which does not fit {where}. {_ADVICE}")
    return trained


def _dense_shapes(module: Module, encoder: SentenceTransformerFolder) -> dict[str, Shape]:
    name = f"{module.path}/config.json"
    fields = encoder.home.read_json(name) if module.kind == "Dense" and encoder.home.has(name) else {}
    if "out_features" not in fields or fields.get("use_residual"):
        return {}
    bias = {"linear.bias": (fields["out_features"],)} if fields.get("bias", True) else {}
    return {"linear.weight": (fields["out_features"], fields.get("in_features", 0))} | bias
