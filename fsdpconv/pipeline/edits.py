"""The steps for --exclude, --include and --rename.

A pattern acts on the stored names if it matches any of them, and otherwise on the published ones. It never acts on
both: an exclusion must not catch a tensor that was only then given the excluded one's name.
"""

from dataclasses import replace

from fsdpconv.codes import Code
from fsdpconv.errors import AmbiguousError
from fsdpconv.job import Job
from fsdpconv.names.patterns import match_all, parse_rename, rename_all
from fsdpconv.notes import Notes
from fsdpconv.pipeline.fitting import fit_to_model
from fsdpconv.pipeline.naming import as_published, recognise_names
from fsdpconv.readers.wrappers import uniquely
from fsdpconv.weights import Kind, Patterns, Weights


def exclude_stored(weights: Weights, job: Job) -> Weights:
    """Before LoRA as well as after it, so that one of several adapters can be chosen."""
    excluded, unmatched = match_all(job.options.exclude, weights.tensors)
    unused = tuple(glob for glob in weights.patterns.exclude if glob in unmatched)
    return replace(weights.leaving_out(excluded), patterns=weights.patterns._replace(exclude=unused))


def edit_stored(weights: Weights, job: Job) -> Weights:
    weights = exclude_stored(weights, job)
    patterns = weights.patterns
    included, unused = match_all(patterns.include, weights.tensors)
    if unused:  # What those would select is not known yet, so nothing can be left out.
        origins = frozenset(origin for name in included for origin in weights.origins_of(name))
        weights = replace(weights, patterns=patterns._replace(include=unused, included=origins))
        if patterns.rename and _includes_by_published_name(weights, job):
            return weights  # Renaming comes after selecting.
    elif patterns.include:
        weights = replace(
            weights.leaving_out(weights.tensors.keys() - included), patterns=patterns._replace(include=())
        )
    return _renamed(weights)


def edit_published(weights: Weights, job: Job) -> Weights:
    patterns = weights.patterns
    left_out, unused_excludes = match_all(patterns.exclude, weights.tensors)
    included, unused_includes = match_all(patterns.include, weights.tensors)
    if patterns.include:
        others = weights.tensors.keys() - included
        left_out |= {name for name in others if patterns.included.isdisjoint(weights.origins_of(name))}
    weights = _renamed(weights.leaving_out(left_out))
    if job.options.selects and not weights.tensors:
        raise AmbiguousError("--include and --exclude leave no tensor. `fsdpconv inspect --tensors` lists the names.")
    unused_renames = [parse_rename(rule)[0].pattern for rule in weights.patterns.rename]
    for option, unused in (("include", unused_includes), ("exclude", unused_excludes), ("rename", unused_renames)):
        for pattern in unused:
            job.notes.report(Code.UNUSED_OPTION, f"--{option} '{pattern}' matches no tensor.")
    return replace(weights, patterns=Patterns())


def _includes_by_published_name(weights: Weights, job: Job) -> bool:
    if weights.kind is not Kind.MODEL or job.options.names == "stored":
        return False
    fitted = fit_to_model(recognise_names(weights, job), replace(job, notes=Notes(quiet=True)))
    return bool(match_all(weights.patterns.include, as_published(fitted))[0])


def _renamed(weights: Weights) -> Weights:
    if not weights.patterns.rename:
        return weights
    new_names, unused = rename_all(weights.patterns.rename, weights.tensors)
    tensors = uniquely((old, new, weights.tensors[old]) for old, new in new_names.items())
    renamed = weights.remade(tensors, {new: (old,) for old, new in new_names.items() if new != old})
    left_out, _ = rename_all(weights.patterns.rename, weights.left_out)
    renamed = replace(renamed, left_out={new: weights.left_out[old] for old, new in left_out.items()})
    return replace(renamed, patterns=weights.patterns._replace(rename=unused))
