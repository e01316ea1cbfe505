"""Gathers the files which go beside the weights, and reports those that would not work with them."""

import json
from dataclasses import replace
from typing import Any

from fsdpconv import jsonfile
from fsdpconv.codes import Code
from fsdpconv.job import Job
from fsdpconv.model.assets.collection import collect, config_file, is_asset
from fsdpconv.model.assets.file import Assets, report_foreign_links
from fsdpconv.model.assets.other_library import is_surely_a_models
from fsdpconv.model.assets.tokenizer import SETTINGS, WHOLE, lacks_vocabulary
from fsdpconv.model.assets.tokenizer4 import for_both_releases
from fsdpconv.model.base_hints import advice_on_base
from fsdpconv.model.config import Config, Library
from fsdpconv.model.folders import CONFIG
from fsdpconv.pipeline.chat import report_unsaved_chat, stored_arguments, with_trained_template
from fsdpconv.pipeline.end_tokens import Gathered, with_end_tokens
from fsdpconv.pipeline.results import Resolved
from fsdpconv.pipeline.vocabulary import validate_tokenizer
from fsdpconv.weights import Kind, Weights


def gather_assets(weights: Weights, resolved: Resolved, job: Job) -> tuple[Weights, Assets]:
    """The weights' config states the end token too, and so may change."""
    # An adapter is loaded on top of a base model, which brings the config, and can bring the tokenizer.
    config = None if weights.kind is Kind.ADAPTER else weights.config
    if config and config.library is Library.DIFFUSERS:
        report_foreign_links(files := {CONFIG: config_file(config, job.folders)}, job.notes)
        return weights, files
    files = collect(
        job.folders, config, job.notes, job.tokenizer, resolved.modules.encoder if resolved.modules else None
    )
    report_foreign_links(files, job.notes)
    parsed = _parsed(files, job)
    if weights.kind is not Kind.ADAPTER:
        _report_what_is_absent(config, resolved, job)
    if parsed is None:
        return weights, files
    validate_tokenizer(weights, resolved.lora, job)

    arguments = stored_arguments(job)
    files = with_trained_template(_for_both_releases(files, parsed), arguments, job)
    of_transformers = config if config and config.library is Library.TRANSFORMERS else None
    gathered = Gathered(files, parsed)
    files, ending = with_end_tokens(gathered, of_transformers, arguments, job)
    if arguments is None:
        report_unsaved_chat(files, gathered.stops(), job)
    if ending is not None and ending is not config:
        weights, files[CONFIG] = replace(weights, config=ending), config_file(ending, job.folders)
    return weights, dict(sorted(files.items()))


def _parsed(files: Assets, job: Job) -> dict[str, Any] | None:
    """The JSON files that a loader opens. None if one is damaged."""
    parsed, is_sound = {}, True
    for name, file in files.items():
        if name.endswith(".json") and (is_asset(name) or "/" in name):
            try:
                parsed[name] = json.loads(file.contents if isinstance(file.contents, bytes) else file.contents.read())
            except (ValueError, RecursionError) as error:
                is_sound = False
                job.notes.report(
                    Code.SIDE_FILE,
                    f"{name} in {file.origin} is not valid JSON ({error}), so it may have been cut short.",
                    "Copy it again. For a tokenizer's file, you can also name a whole tokenizer with --tokenizer.",
                )
    return parsed if is_sound else None


def _report_what_is_absent(config: Config | None, resolved: Resolved, job: Job) -> None:
    match, tokenizer, notes = resolved.match, job.tokenizer_home, job.notes
    if config and config.library is Library.OTHER and resolved.modules is None:
        if not is_surely_a_models(config) and match is None:
            notes.report(
                Code.NO_CONFIG,
                f"config.json in {config.origin} has no model_type, so transformers cannot open the result.",
                f"If it is meant for transformers: {advice_on_base(job.folders)}",
            )
        return
    if config is None and resolved.modules is None:
        message = "No config.json was found, so from_pretrained cannot open the result."
        notes.report(Code.NO_CONFIG, message, advice_on_base(job.folders))
    # A model of images or sound has no vocabulary.
    reads_tokens = (
        not (config and match) or match.architecture.embedding or "vocab_size" in jsonfile.inline(config.fields)
    )
    # A pipeline keeps the tokenizer of its text encoder in a folder of its own.
    if tokenizer is None and reads_tokens and not job.is_in_pipeline:
        remedy = "Name a folder or Hub id that has one with --tokenizer, or with --model."
        notes.report(Code.NO_TOKENIZER, "No tokenizer was found.", remedy)
    elif tokenizer and lacks_vocabulary(tokenizer, job.folders):
        notes.report(
            Code.SIDE_FILE,
            f"{tokenizer.label} has a tokenizer's settings, but not all of its vocabulary.",
            "Copy it again. For a tokenizer's file, you can also name a whole tokenizer with --tokenizer.",
        )


def _for_both_releases(files: Assets, parsed: dict[str, Any]) -> Assets:
    """A processor may have further tokenizers, in folders of their own."""
    for name, file in files.items():
        if name.rpartition("/")[2] == SETTINGS and isinstance(file.contents, bytes):
            whole = parsed.get(name.replace(SETTINGS, WHOLE))
            settings = jsonfile.parse_object(file.contents, name)
            if (restated := for_both_releases(settings, whole if isinstance(whole, dict) else {})) != settings:
                files = files | {name: file._replace(contents=jsonfile.render(restated))}
    return files
