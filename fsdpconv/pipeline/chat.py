"""The chat template that the model was trained with, where no file beside the checkpoint holds it."""

from fsdpconv.codes import Code
from fsdpconv.errors import Error
from fsdpconv.job import Job
from fsdpconv.locations import printable
from fsdpconv.model.assets.chat_template import (
    as_files,
    is_template_file,
    read_template,
    templates_in,
    with_one_template,
)
from fsdpconv.model.assets.file import Assets
from fsdpconv.model.training_args import TrainingArgs, find_training_args


def stored_arguments(job: Job) -> TrainingArgs | None:
    """None also where the run has saved its tokenizer, which has the template and the end token."""
    home = job.tokenizer_home
    if home and home.beside_checkpoint and templates_in(home):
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


def _is_at_hand(named: str, job: Job) -> bool:
    """Whether the template that has been gathered is the trained one. --tokenizer may only name the base's again."""
    if named in (job.options.model, job.options.tokenizer):
        return True
    if any(templates_in(folder) for folder in job.folders if folder.beside_checkpoint):
        return True
    chosen = templates_in(job.tokenizer) if job.tokenizer else {}
    return bool(chosen) and not (job.base and chosen == templates_in(job.folders[-1]))
