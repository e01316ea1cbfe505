"""What a match means for the user: the problems, the notes on what was decided, and the closing summary."""

from collections import Counter
from collections.abc import Iterator

from fsdpconv.codes import Code
from fsdpconv.job import Job
from fsdpconv.matching.architecture import Architecture, Parameter
from fsdpconv.matching.corrections import has_square_experts
from fsdpconv.matching.match import Match
from fsdpconv.matching.matcher import is_encoder_alone, match_layout
from fsdpconv.matching.resizing import with_vocabulary_of
from fsdpconv.model.config import Config, Library
from fsdpconv.names.naming import PUBLISHED
from fsdpconv.names.templates import folded
from fsdpconv.notes import Notes, Remark
from fsdpconv.pipeline.patterns import excuse_unselected
from fsdpconv.pipeline.results import Resolved
from fsdpconv.problems import Problem
from fsdpconv.regexes import regex
from fsdpconv.text import plural, some
from fsdpconv.weights import Summary, Weights

_FUSED_EXPERTS = regex(r"\.experts\.gate_up_proj$")


def validate_match(weights: Weights, resolved: Resolved, job: Job) -> Summary:
    match, config, notes = resolved.match, resolved.given_config, job.notes
    # Tensors that match have been compared with a model that was built, so its config is sound.
    if config and not resolved.naming.obstacle and (match is None or match.comparison.is_another_model):
        matcher = job.matcher(config)
        if reason := matcher and matcher.rejection():
            notes.report(
                Code.CONFIG,
                f"transformers {_transformers_version()} rejects config.json from {config.origin} ({reason}).",
                "Correct the field with --set-config, or name another config with --model. If a later release wrote "
                "it, install that one.",
            )
            return Summary(False, "transformers does not open this with its config.")
    quantized = weights.quantized_modules()
    if quantized and config and config.library is Library.TRANSFORMERS and not config.states_quantization:
        notes.report(
            Code.QUANTIZATION,
            f"The weights of {some(sorted(quantized), 2)} are quantized, but config.json from {config.origin} has no "
            "quantization_config, so their codes would be taken for weights.",
            "Give --model the quantized release, or add that field with --set-config.",
        )
    if match is None:
        return _validate_unknown_model(weights, resolved, job)

    found, name, is_as_stored = match.comparison, match.architecture.name, job.options.names == "stored"
    checked = f"checked by {match.architecture.source}"
    if found.mismatched_keys or found.is_misnamed or found.unexpected_keys:
        summary = Summary(False, f"{name} does not open this with the trained weights ({checked}).")
    elif absent := len(match.missing_names + match.absent_names(found.missing_pooler + found.left_out)):
        how = "does not open this, for want of" if match.loose_pieces else "opens this, but with"
        count = plural(absent, "tensor" if match.loose_pieces else "random tensor")
        summary = Summary(False, f"{name} {how} {count} ({checked}).")
    elif quantized:
        summary = Summary(None, f"the weights are quantized, so only the names and the unpacked shapes were {checked}")
    else:
        summary = Summary(True, f"{name} opens this, with every name and shape {checked}.")

    if found.is_misnamed and (is_as_stored or job.selection.is_part):
        # Other names than the model's are what --names stored and --key ask for, so this is only a warning.
        notes.add([_names(match)._replace(code=Code.STORED_NAMES if is_as_stored else Code.SELECTION, remedy="")])
        return summary
    notes.add(_problems(match, shapes_inferred=job.checkpoint.shapes_inferred))
    if is_as_stored and (resolved.naming.is_a_trainers or match.keys.prefix.removed):
        notes.report(
            Code.STORED_NAMES, f"Under these names {name} would load random weights.", "Leave out --names stored."
        )
        summary = Summary(False, f"{name} does not open this under the stored names.")
    elif not (found.mismatched_keys or found.is_misnamed):
        _tell_decisions(match, weights, config, job)
        _report_choice_of_class(match, notes)
        if not (is_as_stored or found.missing_keys):
            _report_leftovers(match, notes)
        _report_token_ids(match, config, notes)
    for doubt in () if summary.loads else job.checkpoint.doubts:
        notes.report(Code.UNCHECKED, doubt)
    return summary


def _validate_unknown_model(weights: Weights, resolved: Resolved, job: Job) -> Summary:
    config, notes = resolved.given_config, job.notes
    if job.checkpoint.shapes_inferred:
        notes.report(
            Code.UNCHECKED,
            "These files store no global shapes, so without a known model (--model) a lost last rank goes unseen.",
        )
    for doubt in job.checkpoint.doubts:
        notes.report(Code.UNCHECKED, doubt)
    if resolved.naming is PUBLISHED and any(map(_FUSED_EXPERTS.search, weights.tensors)):
        notes.report(
            Code.UNCHECKED,
            "The experts are fused, and without a known model (--model) they stay so. If they are published apart, "
            "only transformers 5 loads the result.",
        )
    if layout := job.given_layout:  # It has the names that the model had in training.
        architecture = Architecture(
            "the model of the layout",
            f"the layout {layout.origin}",
            {entry.name: Parameter(entry.shape, entry.buffer) for entry in layout.entries},
            ties={entry.name: entry.tied_to for entry in layout.entries if entry.tied_to},
        )
        match = excuse_unselected(match_layout(weights.stored[0], architecture), resolved.stored_naming, job.options)
        notes.add(_problems(match, shapes_inferred=job.checkpoint.shapes_inferred))
    if config is None:
        return Summary(None, "there is no config.json")

    if resolved.naming.obstacle:
        notes.report(Code.STORED_NAMES, f"Kept {resolved.naming.name}'s names, which transformers does not load.")
    if config.library is Library.DIFFUSERS:
        return Summary(None, f"no weights of --model and no installed diffusers show what {config.class_name} has")
    if config.library is Library.OTHER:
        return Summary(None, "config.json is of another library, and no weights of --model show what the model has")
    if job.options.names == "hub":
        with_vocabulary_of(weights.tensors, config)  # Refuses an embedding that contradicts the config.
    if config.has_own_code:
        return Summary(
            None, f"{config.class_name} is defined by code beside its config, which --trust-remote-code would run"
        )
    return Summary(
        None, f"the installed transformers does not know {config.class_name or 'its class'}, or cannot build it here"
    )


def _transformers_version() -> str:
    from importlib.metadata import version  # It takes 20 ms to import.

    return version("transformers")


def _model_of(match: Match) -> str:
    name = match.architecture.name
    return f"{name} under config.json from {match.config.origin}" if match.config.fields else name


def _problems(match: Match, *, shapes_inferred: bool) -> Iterator[Problem]:
    found, name = match.comparison, match.architecture.name
    if found.mismatched_keys:
        yield _shapes(match, shapes_inferred)
    if found.is_misnamed:
        yield _names(match)
    elif found.missing_keys:
        yield _missing(match)
    elif found.unexpected_keys:
        yield Problem(
            Code.UNEXPECTED,
            f"{_model_of(match)} has no place for {plural(len(found.unexpected_keys), 'tensor')} inside the model, and "
            "would "
            f"run without them: {some(found.unexpected_keys)}.",
            "If the config is another model's, correct it with --model or --set-config. If the model does not use "
            "them, leave them out with --exclude.",
            tuple(found.unexpected_keys),
        )
    if found.outside and not found.is_misnamed:
        removed = match.keys.prefix.removed
        place = f" outside the prefix '{removed}.'" if set(found.outside) <= set(match.keys.prefix.outside) else ""
        message = f"Kept {plural(len(found.outside), 'tensor')}{place} that {name} does not use: {some(found.outside)}."
        yield Problem(Code.OUTSIDE_MODEL, message, tensors=tuple(found.outside))
    if found.missing_pooler:
        message = f"The checkpoint has no pooler, so {name} gives a random pooler_output. Its other outputs are right."
        yield Problem(Code.NO_POOLER, message, tensors=tuple(found.missing_pooler))
    if left_out := match.absent_names(found.left_out):
        message = (
            f"The selection leaves out {plural(len(left_out), 'tensor')} of {name}, which would load as random: "
            f"{some(left_out)}."
        )
        yield Problem(Code.SELECTION, message, tensors=tuple(left_out))


def _shapes(match: Match, shapes_inferred: bool) -> Problem:
    # Experts that cannot be stacked are all listed. The one to blame has a shape that its neighbours do not.
    shapes = match.comparison.mismatched_keys
    counts = Counter(
        (folded(name), shape) for name, shape in shapes.items() if name not in match.architecture.parameters
    )
    culprits = sorted(shapes, key=lambda name: counts[folded(name), shapes[name]])
    stored = [match.keys.in_memory.sources_of(name) for name in culprits]
    name, shape = culprits[0], shapes[culprits[0]]
    subject = f"{stored[0][0]} has" if len(stored[0]) == 1 else f"{some(stored[0], 1)} together have"
    if parameter := match.architecture.parameters.get(name):
        is_transposed = len(shape) > 1 and parameter.shape == (*shape[:-2], shape[-1], shape[-2])
        wanted = f"but {_model_of(match)} has {'its transpose, ' if is_transposed else ''}{list(parameter.shape)}"
    else:
        wanted = f"which does not suit {_model_of(match)}"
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


def _names(match: Match) -> Problem:
    missing, extra = match.missing_names, match.comparison.extra_keys
    is_old = _transformers_version().startswith("4.")
    return Problem(
        Code.NAMES,
        f"These are not the tensors of {_model_of(match)}. It needs {len(missing):,} that the checkpoint lacks "
        f"({some(missing, 3)}), and has no place for {len(extra):,} of those there ({some(extra, 3)}), so it "
        "would load random weights.",
        f"{'If it was trained with transformers 5, install that. ' if is_old else ''}Check --model, match the names "
        "with --rename, leave extra tensors out with --exclude, or keep all as it is with --names stored.",
        tuple(missing),
    )


def _missing(match: Match) -> Problem:
    absent, architecture = match.comparison.missing_keys, match.architecture
    missing = match.missing_names
    if match.base_keys:  # Those that can be filled in come first.
        fillable = set(match.published_names([name for name in absent if name in match.base_keys.in_memory.tensors]))
        missing.sort(key=lambda name: name not in fillable)
    remedy = "If they were frozen and not saved, --fill-missing takes them from --model."
    if absent == [architecture.head] and architecture.can_untie:
        remedy += " If the head was tied to the embedding, say so with --set-config tie_word_embeddings=true."
    message = (
        f"The checkpoint lacks {plural(len(missing), 'tensor')} of {architecture.name}, which would load as random: "
        f"{some(missing)}."
    )
    return Problem(Code.MISSING, message, remedy, tuple(missing))


def _tell_decisions(match: Match, weights: Weights, given: Config | None, job: Job) -> None:
    prefix, name, notes = match.keys.prefix, match.architecture.name, job.notes
    if prefix.removed:
        added = f", and put '{prefix.added}.' in its place" if prefix.added else ""
        notes.tell(f"Removed the prefix '{prefix.removed}.'{added}, since the rest then matches {name}.")
    elif prefix.added and any(key.startswith(f"{prefix.added}.") for key in weights.tensors):
        notes.tell(f"Added the prefix '{prefix.added}.', under which {name} keeps its bare model.")
    if given and given.class_name not in ("", name):
        notes.tell(f"The tensors are those of {name}, and not of {given.class_name} as the config says.")
    if given and match.config.label_count != given.label_count:
        notes.tell("No tensor holds the names of the labels. --set-config can put them into id2label and label2id.")
    if job.options.names == "hub" and has_square_experts(match.architecture):
        notes.tell("Some stacks of experts are square, so no form suits both transformers 4 and 5.")
    if job.options.names == "hub" and match.architecture.unpublishable:
        notes.report(
            Code.FEW_LOADERS,
            f"save_pretrained reshapes {some(match.architecture.unpublishable, 2)} of {name} in a way that is not "
            "supported. They stay as they are in memory, so only transformers 5 may load the result.",
        )


def _option_that_chooses(match: Match) -> str:
    return f"""--set-config 'architectures=["{match.architecture.name}"]'"""


def _report_leftovers(match: Match, notes: Notes) -> None:
    if match.leftovers is None:
        return
    names, other_class, names_there = match.leftovers
    theirs = f" Compare {other_class}, which has {some(names_there, 2)}." if other_class else ""
    notes.report(
        Code.CLASS,
        f"The checkpoint fits {match.architecture.name} only without {some(names, 3)}, which the trained model "
        f"probably used.{theirs}",
        "If only the names differ, match them with --rename. Otherwise name the class that was trained; or, if code of "
        f"your own runs those tensors, say so with {_option_that_chooses(match)}.",
    )


def _report_choice_of_class(match: Match, notes: Notes) -> None:
    name, choose = match.architecture.name, _option_that_chooses(match)
    if match.part_of:
        message = f"The checkpoint has only some of the layers of {match.part_of}, and all those of {name}."
        remedy = f"If the others were frozen, use --fill-missing; if not, say so with {choose}."
        if is_encoder_alone(match):
            notes.tell(f"{message} {remedy}")
        else:
            notes.report(Code.CLASS, message, remedy)
    # A part of a model matches many classes, and a config that is left without a class claims none.
    is_named = match.config.class_name or not match.config.beside_checkpoint
    if match.equal_classes and is_named and not (match.comparison.missing_keys or match.comparison.left_out):
        notes.report(
            Code.CLASS,
            f"The tensors match {some(match.equal_classes, 3)} just as well as {name}, and those compute other things.",
            f"Name the class that was trained, as with {choose}.",
        )


def _report_token_ids(match: Match, given: Config | None, notes: Notes) -> None:
    """`given` is the config before it was made to match the tensors."""
    if given is None:
        return
    old, new, padding = given.number("vocab_size"), match.config.number("vocab_size"), given.number("pad_token_id")
    if old and new and new != old:
        message = f"The vocabulary was resized from {old:,} to {new:,}."
        notes.remarks.append(Remark("resized-vocabulary", match.architecture.embedding, message))
    if match.config.has_changed("vocab_size", "pad_token_id") and new and padding and padding >= new:
        notes.report(
            Code.CONFIG,
            f"pad_token_id is {padding:,}, which a vocabulary of {new:,} lacks.",
            "Correct it with --set-config pad_token_id=N.",
        )
    name = match.architecture.name
    if name.endswith("ForSequenceClassification") and name != given.class_name and padding is None:
        notes.tell(
            "The config has no pad_token_id, which this class needs for padded input. Give the one from training "
            "with --set-config pad_token_id=N."
        )
