"""What the user is told of a fit that was accepted."""

from fsdpconv.fit.fit import Fit
from fsdpconv.model.config import Config
from fsdpconv.notes import Notes
from fsdpconv.pipeline.job import Job
from fsdpconv.pipeline.weights import Weights
from fsdpconv.text import some


def tell_decisions(fit: Fit, weights: Weights, job: Job) -> None:
    prefix, name, notes = fit.spelling.prefix, fit.architecture.name, job.notes
    if prefix.removed:
        added = f", and put '{prefix.added}.' in its place" if prefix.added else ""
        notes.tell(f"Removed the prefix '{prefix.removed}.'{added}, since the rest then fits {name}.")
    elif prefix.added and any(key.startswith(f"{prefix.added}.") for key in weights.tensors):
        notes.tell(f"Added the prefix '{prefix.added}.', under which {name} keeps its bare model.")
    if weights.config and weights.config.class_name not in ("", name):
        notes.tell(f"The tensors are those of {name}, and not of {weights.config.class_name} as the config says.")
    if fit.part_of:
        say = notes.tell if name.endswith("EncoderModel") else notes.warn  # An encoder is often trained alone.
        say(
            f"The checkpoint has only some of the layers of {fit.part_of}, and was taken for {name}. If the others "
            f"""were frozen, use --fill-missing; if not, say so with --set-config 'architectures=["{name}"]'."""
        )
    if fit.rivals:
        notes.tell(
            f"The tensors fit {some(fit.rivals, 3)} just as well as {name}, which was taken as the likeliest. "
            f"""To choose, use --set-config 'architectures=["{fit.rivals[0]}"]'."""
        )
    if weights.config and fit.config.label_count != weights.config.label_count:
        notes.tell("No tensor holds the names of the labels. --set-config can put them into id2label and label2id.")
    if job.options.names == "hub" and fit.architecture.unpublishable:
        notes.warn(
            f"save_pretrained reshapes {some(fit.architecture.unpublishable, 2)} of {name} in a way that is not "
            "supported. They stay as they are in memory, so only transformers 5 may load the result."
        )


def tell_of_token_ids(fit: Fit, given: Config | None, notes: Notes) -> None:
    """`given` is the config before it was made to fit."""
    if given is None:
        return
    old, new, padding = given.number("vocab_size"), fit.config.number("vocab_size"), fit.config.number("pad_token_id")
    if old and new and new < old:
        notes.warn(f"The vocabulary shrank from {old:,} to {new:,}. Check that the tokenizer fits it.")
    is_changed = any("vocab_size:" in change or "pad_token_id:" in change for change in fit.config.changes)
    if is_changed and new and padding and padding >= new:
        notes.warn(
            f"pad_token_id is {padding:,}, which a vocabulary of {new:,} lacks, so transformers may not build the "
            "model. Correct it with --set-config pad_token_id=N."
        )
    name = fit.architecture.name
    if name.endswith("ForSequenceClassification") and name != given.class_name and padding is None:
        notes.tell(
            "The config has no pad_token_id, which this class needs for padded input. Give the one from training "
            "with --set-config pad_token_id=N."
        )
