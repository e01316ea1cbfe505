"""What a fit means for the user: a refusal, warnings, notes, and one line to end with."""

from fsdpconv.errors import DamagedError, Error, UnsupportedError
from fsdpconv.fit.authorities import BuiltInTable, is_installed
from fsdpconv.fit.fit import Fit
from fsdpconv.text import plural, some

NOT_CHECKED = "Not checked against a model"


def published_names(fit: Fit, names: list[str]) -> list[str]:
    return [published for each in fit.published(names).values() for published in each]


def model_of(fit: Fit) -> str:
    name = fit.architecture.name
    return f"{name} under config.json from {fit.config.origin}" if fit.config.fields else name


def describe_conflicts(fit: Fit) -> dict[str, str]:
    """By stored name."""
    described = {}
    for name, shape in fit.comparison.conflicts.items():
        sources, parameter = fit.spelling.in_memory.sources_of(name), fit.architecture.parameters.get(name)
        subject = f"{sources[0]} has" if len(sources) == 1 else f"{some(sources, 1)} together have"
        if parameter is None:
            described[sources[0]] = f"{subject} the shape {list(shape)}, which does not suit {model_of(fit)}"
        else:
            is_transposed = len(shape) > 1 and parameter.admits((*shape[:-2], shape[-1], shape[-2]))
            wanted = f"its transpose, {parameter}" if is_transposed else parameter
            described[sources[0]] = f"{subject} the shape {list(shape)}, but {model_of(fit)} has {wanted}"
    return described


def refusal(fit: Fit, *, shapes_inferred: bool) -> Error | None:
    found = fit.comparison
    second_opinion = ""
    if isinstance(fit.authority, BuiltInTable) and not is_installed("transformers"):
        second_opinion = " This is the built-in table's judgement; the 'transformers' extra would build the model."
    if found.conflicts:
        first, *others = describe_conflicts(fit).items()
        likewise = f" Other shapes conflict in {some((name for name, _ in others), 2)}." if others else ""
        return DamagedError(f"{first[1]}.{likewise} {_cause(shapes_inferred)}{second_opinion}")
    if found.is_another_model:
        missing = published_names(fit, found.missing)
        return UnsupportedError(
            f"These are not the tensors of {model_of(fit)}. It needs {len(missing):,} that the checkpoint lacks "
            f"({some(missing, 3)}), and has no place for {len(found.leftover):,} of those there "
            f"({some(found.leftover, 3)}), so it would load random weights. Check --model, match the names with "
            f"--rename, leave extra tensors out with --exclude, or keep all as it is with --names stored."
            + second_opinion
        )
    return None


def _cause(shapes_inferred: bool) -> str:
    if shapes_inferred:
        return (
            "These files store no global shape, so the last rank's files are probably missing: find them, or those "
            "shards are lost."
        )
    return (
        "If the config is another model's, correct it with --model or --set-config; --names stored converts in spite "
        "of it. Otherwise one rank's to_local() shards were saved as if whole, and the rest is lost: save with "
        "torch.distributed.checkpoint next time."
    )


def missing_message(fit: Fit) -> str | None:
    missing = published_names(fit, fit.comparison.missing + fit.comparison.missing_buffers)
    if not missing:
        return None
    if fit.base:  # Those that can be filled in come first.
        in_base = fit.base.in_memory.tensors.keys() & {*fit.comparison.missing, *fit.comparison.missing_buffers}
        fillable = set(published_names(fit, list(in_base)))
        missing.sort(key=lambda name: name not in fillable)
    return (
        f"The checkpoint lacks {plural(len(missing), 'tensor')} of {fit.architecture.name}, which would load as "
        f"random: {some(missing)}. If they were frozen and not saved, --fill-missing takes them from --model."
    )


def leftover_message(fit: Fit) -> str | None:
    leftover, removed = fit.comparison.leftover, fit.spelling.prefix.removed
    if not leftover:
        return None
    is_outside = removed and set(leftover) <= set(fit.spelling.prefix.outside)
    place = f" outside the prefix '{removed}.'" if is_outside else ""
    return f"Kept {plural(len(leftover), 'tensor')}{place} that {fit.architecture.name} does not use: {some(leftover)}."


def warnings(fit: Fit) -> list[str]:
    messages = [missing_message(fit), leftover_message(fit)]
    if left_out := published_names(fit, fit.comparison.left_out):
        messages.append(
            f"The selection leaves out {plural(len(left_out), 'tensor')} of {fit.architecture.name}, which would load "
            f"as random: {some(left_out)}."
        )
    return [message for message in messages if message]


def summary(fit: Fit) -> str:
    found, name = fit.comparison, fit.architecture.name
    checked = f"checked by {fit.architecture.source}"
    if found.is_another_model:
        return f"{name} does not open this with the trained weights ({checked})."
    if absent := len(published_names(fit, found.missing + found.missing_buffers + found.left_out)):
        return f"{name} opens this, but with {plural(absent, 'random tensor')} ({checked})."
    return f"{name} opens this, with every name and shape {checked}."
