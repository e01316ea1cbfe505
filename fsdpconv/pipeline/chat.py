"""The chat template that the model was trained with, where no file beside the checkpoint holds it."""

import shlex
from collections.abc import Iterable

from fsdpconv.codes import Code
from fsdpconv.errors import Error
from fsdpconv.job import Job
from fsdpconv.locations import printable
from fsdpconv.model.assets.chat_template import (
    as_files,
    gathered_templates,
    is_template_file,
    read_template,
    templates_in,
    with_one_template,
)
from fsdpconv.model.assets.file import Assets
from fsdpconv.model.folders import Folder
from fsdpconv.model.training_args import TRAINING_ARGS, TrainingArgs, find_training_args, is_run_of_trl


def stored_arguments(job: Job) -> TrainingArgs | None:
    """None also where the run has saved its tokenizer, which has the template and the end token."""
    home = job.tokenizer_home
    if home and home.beside_checkpoint and _has_trained_template(home, job):
        return None
    try:
        return find_training_args(job.folders)
    except Error as error:
        if not (job.options.chat_template and job.options.eos_token) and not job.tokenizer:
            message = (
                f"The run may have had its own chat template or end token, but its arguments are unreadable: {error}"
            )
            job.notes.report(
                Code.CHAT, message, "Copy that file again, or name the trained tokenizer with --tokenizer."
            )
        return None


def with_trained_template(files: Assets, arguments: TrainingArgs | None, job: Job) -> Assets:
    place = job.open_files.place(job.options.chat_template) if job.options.chat_template else None
    if arguments and (named := arguments.chat_template_path) and not _is_at_hand(named, job):
        shown = printable(named)
        if arguments.clones_a_model and not (place and job.options.eos_token):
            job.notes.report(
                Code.CHAT,
                f"The run took its chat template, its end token and any added tokens from {shown}, and has saved none.",
                "If that model has the trained vocabulary, name it with --tokenizer. Otherwise give its template with "
                "--chat-template and its end token with --eos-token.",
            )
        elif place is None and (path := arguments.template_file()):
            place = job.open_files.place(path)
            job.notes.tell(f"The run was trained with the chat template in {place}, as {arguments.place.name} says.")
        elif place is None:
            job.notes.report(
                Code.CHAT,
                f"The run was trained with the chat template in {shown}, which is not there or has changed since.",
                "Name the trained one with --chat-template.",
            )
    if place:
        chosen = as_files(read_template(place), str(place))
        files = {name: file for name, file in files.items() if not is_template_file(name)}
        files |= {name: file._replace(differs_in="the chat template") for name, file in chosen.items()}
    return with_one_template(files)


def report_unsaved_chat(files: Assets, stops: Iterable[str], job: Job) -> None:
    """With sharded state dicts, the Trainer saves neither its tokenizer nor its arguments.

    The base model's tokenizer is then taken only if it is fit for chat: it has a template, which ends a turn with one
    of the `stops`. Otherwise TRL was given another template or end token, or else trained on plain text.
    """
    home, options = job.tokenizer_home, job.options
    if home is None or home.beside_checkpoint or not is_run_of_trl(job.folders):
        return
    if job.tokenizer and not options.chat_template:
        return
    template = "".join(gathered_templates(files).values())
    ends_turns = any(stop in template for stop in ("eos_token", *stops))
    if options.chat_template and not ends_turns and options.eos_token:
        job.notes.report(Code.UNCHECKED, "The chat template has none of the end tokens, so the model may never stop.")
    elif options.chat_template and not ends_turns:
        message = f"The chat template has none of the end tokens of {home.label}, so the model would never stop."
        job.notes.report(Code.CHAT, message, "Give the one that ends its turns with --eos-token.")
    elif not template or not (options.eos_token or ends_turns):
        fault = "its chat template does not end a turn with an end token" if template else "it has no chat template"
        job.notes.report(
            Code.CHAT,
            f"TRL may have trained this with a new chat template or end token, but has saved neither. The tokenizer of "
            f"{home.label} is not enough, since {fault}.",
            "Give the trained ones with --chat-template and --eos-token. If the run used that tokenizer as it is, say "
            f"so with --tokenizer {shlex.quote(home.label)}.",
        )
    elif not options.chat_template:
        job.notes.tell(
            f"The run has saved no tokenizer, so the chat template and the end token are those of {home.label}. If TRL "
            "was given others, name them with --chat-template and --eos-token."
        )


def _is_at_hand(named: str, job: Job) -> bool:
    """Whether the template that has been gathered is the trained one."""
    folders = [*filter(None, [job.tokenizer]), *(folder for folder in job.folders if folder.beside_checkpoint)]
    return named in (job.options.model, job.options.tokenizer) or any(
        _has_trained_template(each, job) for each in folders
    )


def _has_trained_template(folder: Folder, job: Job) -> bool:
    """One that was not saved with the arguments may be no more than a copy of the base model's."""
    templates = templates_in(folder)
    is_the_bases = job.base is not None and templates == templates_in(job.folders[-1])
    return bool(templates) and (TRAINING_ARGS in folder.names or not is_the_bases)
