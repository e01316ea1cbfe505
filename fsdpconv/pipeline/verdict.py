"""What a fit means for the user: its problems, and one line to end with."""

from collections.abc import Iterator
from typing import NamedTuple

from fsdpconv.codes import Code
from fsdpconv.matching.match import Match
from fsdpconv.problems import Problem
from fsdpconv.text import plural, some


class Summary(NamedTuple):
    loads: bool | None = None
    """Whether the weights are all of a model's. None if they were not checked against one."""
    detail: str = ""
    """A sentence on which class opens them; or, if they were not checked, a clause on why."""

    def __str__(self) -> str:
        return f"Not checked against a model: {self.detail}." if self.loads is None and self.detail else self.detail


def published_names(fit: Match, names: list[str]) -> list[str]:
    return [published for each in fit.published(names).values() for published in each]


def model_of(fit: Match) -> str:
    name = fit.architecture.name
    return f"{name} under config.json from {fit.config.origin}" if fit.config.fields else name


def problems(fit: Match, *, shapes_inferred: bool) -> Iterator[Problem]:
    found, name = fit.comparison, fit.architecture.name
    if found.mismatched_keys:
        yield _shapes(fit, shapes_inferred)
    if found.is_misnamed:
        yield _names(fit)
    elif found.missing:
        yield _missing(fit)
    elif found.unexpected:
        yield Problem(
            Code.UNEXPECTED,
            f"{model_of(fit)} has no place for {plural(len(found.unexpected), 'tensor')} inside the model, and would "
            f"run without them: {some(found.unexpected)}.",
            "If the config is another model's, correct it with --model or --set-config. If the model does not use "
            "them, leave them out with --exclude.",
            tuple(found.unexpected),
        )
    if found.outside and not found.is_misnamed:
        removed = fit.spelling.prefix.removed
        place = f" outside the prefix '{removed}.'" if set(found.outside) <= set(fit.spelling.prefix.outside) else ""
        message = f"Kept {plural(len(found.outside), 'tensor')}{place} that {name} does not use: {some(found.outside)}."
        yield Problem(Code.OUTSIDE_MODEL, message, tensors=tuple(found.outside))
    if found.missing_pooler:
        message = f"The checkpoint has no pooler, so {name} gives a random pooler_output. Its other outputs are right."
        yield Problem(Code.NO_POOLER, message, tensors=tuple(found.missing_pooler))
    if left_out := published_names(fit, found.left_out):
        message = (
            f"The selection leaves out {plural(len(left_out), 'tensor')} of {name}, which would load as random: "
            f"{some(left_out)}."
        )
        yield Problem(Code.SELECTION, message, tensors=tuple(left_out))


def _shapes(fit: Match, shapes_inferred: bool) -> Problem:
    stored = [fit.spelling.in_memory.sources_of(name) for name in fit.comparison.mismatched_keys]
    name, shape = next(iter(fit.comparison.mismatched_keys.items()))
    subject = f"{stored[0][0]} has" if len(stored[0]) == 1 else f"{some(stored[0], 1)} together have"
    if parameter := fit.architecture.parameters.get(name):
        is_transposed = len(shape) > 1 and parameter.shape == (*shape[:-2], shape[-1], shape[-2])
        wanted = f"but {model_of(fit)} has {'its transpose, ' if is_transposed else ''}{list(parameter.shape)}"
    else:
        wanted = f"which does not suit {model_of(fit)}"
    names = tuple(sources[0] for sources in stored)
    likewise = f" Other shapes conflict in {some(names[1:], 2)}." if names[1:] else ""
    remedy = (
        "These files store no global shape, so the last rank's files are probably missing: find them, or those "
        "shards are lost."
        if shapes_inferred
        else "If the config is another model's, correct it with --model or --set-config. Otherwise one rank's "
        "to_local() shards were saved as if whole, and the rest is lost: save with torch.distributed.checkpoint next "
        "time."
    )
    return Problem(Code.SHAPE, f"{subject} the shape {list(shape)}, {wanted}.{likewise}", remedy, names)


def _names(fit: Match) -> Problem:
    from importlib.metadata import version

    missing, leftover = published_names(fit, fit.comparison.missing), fit.comparison.leftover
    is_old = version("transformers").startswith("4.")
    return Problem(
        Code.NAMES,
        f"These are not the tensors of {model_of(fit)}. It needs {len(missing):,} that the checkpoint lacks "
        f"({some(missing, 3)}), and has no place for {len(leftover):,} of those there ({some(leftover, 3)}), so it "
        "would load random weights.",
        f"{'If it was trained with transformers 5, install that. ' if is_old else ''}Check --model, match the names "
        "with --rename, leave extra tensors out with --exclude, or keep all as it is with --names stored.",
        tuple(missing),
    )


def _missing(fit: Match) -> Problem:
    absent, architecture = fit.comparison.missing, fit.architecture
    missing = published_names(fit, absent)
    if fit.base:  # Those that can be filled in come first.
        fillable = set(published_names(fit, [name for name in absent if name in fit.base.in_memory.tensors]))
        missing.sort(key=lambda name: name not in fillable)
    remedy = "If they were frozen and not saved, --fill-missing takes them from --model."
    if absent == [architecture.head] and architecture.can_untie:
        remedy += " If the head was tied to the embedding, say so with --set-config tie_word_embeddings=true."
    message = (
        f"The checkpoint lacks {plural(len(missing), 'tensor')} of {architecture.name}, which would load as random: "
        f"{some(missing)}."
    )
    return Problem(Code.MISSING, message, remedy, tuple(missing))


def summary(fit: Match, *, is_quantized: bool) -> Summary:
    found, name = fit.comparison, fit.architecture.name
    checked = f"checked by {fit.architecture.source}"
    if found.mismatched_keys or found.is_misnamed or found.unexpected:
        return Summary(False, f"{name} does not open this with the trained weights ({checked}).")
    if absent := len(published_names(fit, found.missing + found.missing_pooler + found.left_out)):
        return Summary(False, f"{name} opens this, but with {plural(absent, 'random tensor')} ({checked}).")
    if is_quantized:
        return Summary(None, f"the weights are quantized, so only the names and the unpacked shapes were {checked}")
    return Summary(True, f"{name} opens this, with every name and shape {checked}.")
