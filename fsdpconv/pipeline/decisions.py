"""What the user is told of a fit that was accepted, and the choices that it leaves open."""

from fsdpconv.codes import Code
from fsdpconv.job import Job
from fsdpconv.matching.match import Match
from fsdpconv.matching.matcher import is_encoder_alone
from fsdpconv.model.config import Config
from fsdpconv.notes import Notes, Remark
from fsdpconv.text import some
from fsdpconv.weights import Weights


def tell_decisions(fit: Match, weights: Weights, job: Job) -> None:
    prefix, name, notes = fit.spelling.prefix, fit.architecture.name, job.notes
    if prefix.removed:
        added = f", and put '{prefix.added}.' in its place" if prefix.added else ""
        notes.tell(f"Removed the prefix '{prefix.removed}.'{added}, since the rest then fits {name}.")
    elif prefix.added and any(key.startswith(f"{prefix.added}.") for key in weights.tensors):
        notes.tell(f"Added the prefix '{prefix.added}.', under which {name} keeps its bare model.")
    if weights.config and weights.config.class_name not in ("", name):
        notes.tell(f"The tensors are those of {name}, and not of {weights.config.class_name} as the config says.")
    if weights.config and fit.config.label_count != weights.config.label_count:
        notes.tell("No tensor holds the names of the labels. --set-config can put them into id2label and label2id.")
    if job.options.names == "hub" and fit.architecture.unpublishable:
        notes.report(
            Code.FEW_LOADERS,
            f"save_pretrained reshapes {some(fit.architecture.unpublishable, 2)} of {name} in a way that is not "
            "supported. They stay as they are in memory, so only transformers 5 may load the result.",
        )


def report_choice_of_class(fit: Match, notes: Notes) -> None:
    name = fit.architecture.name
    choose = f"""--set-config 'architectures=["{name}"]'"""
    if fit.part_of:
        message = f"The checkpoint has only some of the layers of {fit.part_of}, and all those of {name}."
        remedy = f"If the others were frozen, use --fill-missing; if not, say so with {choose}."
        if is_encoder_alone(fit):
            notes.tell(f"{message} {remedy}")
        else:
            notes.report(Code.CLASS, message, remedy)
    # A part of a model fits many classes, and a config that is left without a class claims none.
    is_named = fit.config.class_name or not fit.config.beside_checkpoint
    if fit.rivals and is_named and not (fit.comparison.missing or fit.comparison.left_out):
        notes.report(
            Code.CLASS,
            f"The tensors fit {some(fit.rivals, 3)} just as well as {name}, and those compute other things.",
            f"Name the class that was trained, as with {choose}.",
        )


def report_token_ids(fit: Match, given: Config | None, notes: Notes) -> None:
    """`given` is the config before it was made to fit."""
    if given is None:
        return
    old, new, padding = given.number("vocab_size"), fit.config.number("vocab_size"), given.number("pad_token_id")
    if old and new and new != old:
        message = f"The vocabulary was resized from {old:,} to {new:,}."
        notes.remarks.append(Remark("resized-vocabulary", fit.architecture.embedding, message))
    if fit.config.has_changed("vocab_size", "pad_token_id") and new and padding and padding >= new:
        notes.report(
            Code.CONFIG,
            f"pad_token_id is {padding:,}, which a vocabulary of {new:,} lacks.",
            "Correct it with --set-config pad_token_id=N.",
        )
    name = fit.architecture.name
    if name.endswith("ForSequenceClassification") and name != given.class_name and padding is None:
        notes.tell(
            "The config has no pad_token_id, which this class needs for padded input. Give the one from training "
            "with --set-config pad_token_id=N."
        )
