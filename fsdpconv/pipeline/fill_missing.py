"""--fill-missing: takes the tensors that were frozen, and so not saved, from the base model."""

from collections.abc import Sequence
from dataclasses import replace

from fsdpconv.errors import AmbiguousError, UnsupportedError
from fsdpconv.job import Job
from fsdpconv.matching.match import Match
from fsdpconv.model import roles
from fsdpconv.model.config import Config
from fsdpconv.names.patterns import match_all
from fsdpconv.names.templates import folded
from fsdpconv.pipeline.results import Resolved
from fsdpconv.quantization.detection import is_quantization_state, quantized, quantized_modules
from fsdpconv.quantization.methods import method_of
from fsdpconv.tensors.lazy import Tensors
from fsdpconv.text import plural, some
from fsdpconv.weights import Weights


def published_base(match: Match | None, job: Job) -> Tensors:
    """The weights of --model under the names that ours are published with; empty if there are none."""
    if not (match and match.base_keys and job.base):
        return {}
    return match.base_keys.naming(match.published_forms, modernise=True).to_published(job.plain_base).tensors


def fill_missing(weights: Weights, resolved: Resolved, excluded: Sequence[str], job: Job) -> Weights:
    """`excluded` are the patterns that have matched stored names. What they match does not come back."""
    base, match = job.require_base("--fill-missing"), resolved.match
    if match is None or match.base_keys is None:
        raise UnsupportedError(f"--fill-missing cannot tell which of the tensors of {base.name} this model lacks.")
    if match.comparison.is_misnamed:
        raise AmbiguousError(
            f"The checkpoint lacks {some(match.missing_names, 2)}, but it also has "
            f"{some(match.comparison.extra_keys, 2)}, for which {match.architecture.name} has no place. Those may be "
            "the trained ones, so --fill-missing takes nothing. Match the names with --rename, or leave the extra "
            "tensors out with --exclude."
        )
    own, published = resolved.naming.to_published(weights.tensors).tensors, published_base(match, job)
    absent = _absent(published, own, match, job.base_config)

    if excluded:
        as_stored = resolved.stored_naming.from_published(absent)
        unwanted = {
            source for name in match_all(excluded, as_stored.tensors)[0] for source in as_stored.sources_of(name)
        }
        absent = {name: tensor for name, tensor in absent.items() if name not in unwanted}

    if quantized_modules(published):  # In a scheme that we do not read.
        # A scale belongs to the weight that it was made for, so it comes only together with that.
        trained = {name.rpartition(".")[0] for name in own if not name.endswith(".bias")}
        scales = {
            name for name in absent if is_quantization_state(name) and quantized_modules({name: absent[name]}) & trained
        }
        absent = {name: tensor for name, tensor in absent.items() if name not in scales}
        if not weights.quantized_modules() and (packed := quantized(published) & absent.keys()):
            settings = job.base_config.quantization if job.base_config else None
            raise UnsupportedError(
                f"--fill-missing would take {min(packed)} from {base.name}, where it is quantized in "
                f"{method_of(settings or {})}, and the trained weights are not. Give --model the unquantized release."
            )

    filled = resolved.naming.from_published(absent).tensors
    if filled:
        job.notes.tell(f"Took {plural(len(filled), 'tensor')} from {base.name}: {some(filled, 3)}.")
        weights = replace(weights, is_dequantized=weights.is_dequantized or job.is_base_dequantized)
    return weights.remade(weights.tensors | filled, {}).with_fingerprint(base.identity())


def _absent(base: Tensors, own: Tensors, match: Match, base_config: Config | None) -> Tensors:
    """The base's tensors that the checkpoint should have, and does not."""
    architecture, known_keys, found = match.architecture, match.keys.known_keys, match.comparison
    # A tensor that is there under another of its names, or in another of its forms, is not missing.
    in_memory = match.keys.in_memory.tensors.keys() & architecture.parameters.keys() - set(found.missing_keys)
    ties = architecture.ties
    supplied = {ties.get(name, name) for name in in_memory}
    tied = [name for name in (*ties, *ties.values()) if ties.get(name, name) in supplied]
    present = {*map(known_keys.modernised, own), *match.published_names([*in_memory - set(found.left_out), *tied])}
    needed = set(match.published_names(architecture.parameters))
    depth = (base_config.number("num_hidden_layers", "n_layer") if base_config else None) or 0

    def comes_along(name: str) -> bool:
        """A base may hold more than its class does, such as a prediction layer.

        A layer that the run pruned is no such.
        """
        layer = roles.layer_of(name)
        is_pruned = layer is not None and layer < depth and folded(name) in known_keys.known
        return architecture.name == match.config.class_name and not roles.is_buffer(name) and not is_pruned

    return {
        name: tensor for name, tensor in base.items() if name not in present and (name in needed or comes_along(name))
    }
