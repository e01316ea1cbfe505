"""The layers that predict further tokens, which engines use for speculative decoding.

transformers does not build them, so its checkpoints lack them, while the config goes on announcing them.
"""

from dataclasses import replace

from fsdpconv.job import Job
from fsdpconv.matching.match import Match
from fsdpconv.model import roles
from fsdpconv.model.config import Config
from fsdpconv.names.patterns import match_all
from fsdpconv.pipeline.casting import main_dtype
from fsdpconv.pipeline.fill_missing import published_base
from fsdpconv.pipeline.results import Resolved
from fsdpconv.quantization.dequantized import Dequantized
from fsdpconv.quantization.detection import quantized_modules
from fsdpconv.quantization.methods import requantized
from fsdpconv.regexes import regex
from fsdpconv.tensors.computed import as_dtype
from fsdpconv.tensors.dtypes import BF16
from fsdpconv.tensors.lazy import Tensors
from fsdpconv.text import plural, some
from fsdpconv.weights import Weights

_COUNTS = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_layers", "num_mtp_modules")
# transformers takes one layer for granted where these do not state the first of those fields.
ONE_BY_DEFAULT = ("bailing_hybrid", "deepseek_v3", "deepseek_v4", "glm4_moe")
_OWN_MODULE = regex(r"(^|\.)mtp(_\w+)?\.")


def settle_prediction_layers(weights: Weights, resolved: Resolved, job: Job) -> Weights:
    """Takes them from the base model. Where that has none that fit, the config says that there are none."""
    config, match = weights.config, resolved.match
    if config is None or match is None or job.options.names == "stored":
        return weights
    if layers := prediction_layers(weights.tensors, config):
        held = sum(name.endswith(".eh_proj.weight") for name in layers) if resolved.stored_naming.is_a_trainers else 0
        for name, count in _counts(config).items():
            if 0 < held < count and name not in job.options.fields_set:  # The run had fewer than its base model.
                config = config.with_field((*config.text_path, name), held, for_serving=True)
        weights = replace(weights, config=config)
        return _with_trained_ends(weights, match, adds_them=resolved.stored_naming.is_a_trainers)
    counts = _counts(config)
    is_wanted = all(counts.values()) and not prediction_layers(resolved.left_out, config)
    if is_wanted and (carried := _from_base(weights, config, match, job)):
        assert job.base and job.base_config
        job.notes.tell(
            f"Took the layers that predict further tokens from {job.base.name}, since transformers does not train "
            f"them: {plural(len(carried), 'tensor')}, such as {some(carried, 1)}."
        )
        for name, count in _counts(job.base_config).items():
            if name in job.base_config.text or name in config.text:
                config = config.with_field((*config.text_path, name), count, for_serving=True)
        weights = weights.remade(weights.tensors | carried, {}).with_fingerprint(job.base.identity())
        return _with_trained_ends(replace(weights, config=config), match, adds_them=False)

    for name in counts.keys() - job.options.fields_set:
        if count := counts[name]:
            job.notes.tell("Nothing at hand holds the layers that predict further tokens, so config.json counts none.")
            config = _without_their_entries(config, count).with_field((*config.text_path, name), 0, for_serving=True)
    return replace(weights, config=config)


def _counts(config: Config) -> dict[str, int]:
    stated = {name: config.text[name] for name in _COUNTS if type(config.text.get(name)) is int}
    return stated or ({_COUNTS[0]: 1} if config.text.get("model_type") in ONE_BY_DEFAULT else {})


def prediction_layers(tensors: Tensors, config: Config) -> Tensors:
    """They are a module of their own, or follow the last layer and join the next token's embedding to its output."""
    depth = config.number("num_hidden_layers") or 0
    joining = [name for name in tensors if ".eh_proj." in name and (roles.layer_of(name) or 0) >= depth]
    starts = tuple({name.partition("eh_proj.")[0] for name in joining})
    return {
        name: tensor
        for name, tensor in tensors.items()
        if name.startswith(starts) or ("mtp" in name and _OWN_MODULE.search(name))
    }


def _from_base(weights: Weights, config: Config, match: Match, job: Job) -> Tensors:
    """Empty unless the base model is the same model, in a precision that can stand beside the result's."""
    base_config, architecture = job.base_config, match.architecture
    if not (base_config and architecture.head and prediction_layers(job.base_tensors(), base_config)):
        return {}
    base = published_base(match, job)
    layers = prediction_layers(base, base_config)
    shared = [name for name in base.keys() & weights.tensors.keys() if roles.layer_of(name) is not None]
    is_the_same = shared and all(base[name].shape == weights.tensors[name].shape for name in shared)
    is_the_same = is_the_same and base_config.model_type == config.model_type
    if weights.quantized_modules():
        layers = requantized(layers)
    elif quantized_modules(layers):
        return {}
    elif not weights.is_dequantized:  # Or else the whole result is rounded later.
        dtype = main_dtype(weights.tensors) or BF16
        layers |= {name: as_dtype(each, dtype) for name, each in layers.items() if isinstance(each, Dequantized)}
    if not is_the_same:
        return {}

    old_depth, depth = (each.number("num_hidden_layers") or 0 for each in (base_config, config))
    carried = {}
    for name, tensor in layers.items():
        if (layer := roles.layer_of(name)) is not None and not _OWN_MODULE.search(
            name
        ):  # The run may have pruned some.
            name = name.replace(f".{layer}.", f".{layer - old_depth + depth}.", 1)
        carried[name] = tensor

    options = job.options
    wanted = match_all(options.include, carried)[0] if options.include else carried.keys()
    return carried if wanted - match_all(options.exclude, carried)[0] == carried.keys() else {}


def _with_trained_ends(weights: Weights, match: Match, *, adds_them: bool) -> Weights:
    """DeepSeek's are published with copies of the embedding and the head, which must follow a resized vocabulary.

    The trainers that train such a layer share the two with it, and store no copies.
    """
    ends = [match.architecture.embedding, match.architecture.head]
    embedding, head = (next(iter(match.published_names([name])), "") if name else "" for name in ends)
    originals = {
        "embed_tokens.weight": embedding,
        "shared_head.head.weight": head if head in weights.tensors else embedding,
    }
    tensors, sources = dict(weights.tensors), dict[str, tuple[str, ...]]()
    for start in (name.removesuffix("eh_proj.weight") for name in weights.tensors if name.endswith(".eh_proj.weight")):
        for leaf, original in originals.items():
            copy, trained = tensors.get(start + leaf), tensors.get(original)
            if trained and (copy.shape != trained.shape if copy else adds_them):
                tensors[start + leaf], sources[start + leaf] = trained, (original,)
    return weights.remade(tensors, sources) if sources else weights


def _without_their_entries(config: Config, count: int) -> Config:
    """Some configs list each layer's kind, and those of the prediction layers last."""
    depth = config.number("num_hidden_layers") or 0
    for name, kinds in config.text.items():
        if name.endswith("layer_types") and isinstance(kinds, list) and len(kinds) == depth + count:
            config = config.with_field((*config.text_path, name), kinds[:depth], for_serving=True)
    return config
