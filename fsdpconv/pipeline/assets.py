"""Gathers the files which go beside the weights, and reports those that would not work with them."""

import json

from fsdpconv import jsonfile
from fsdpconv.codes import Code
from fsdpconv.job import Job
from fsdpconv.model.assets.collection import collect, config_file, is_asset
from fsdpconv.model.assets.file import Asset, Assets, report_foreign_links
from fsdpconv.model.assets.other_library import is_surely_a_models
from fsdpconv.model.assets.tokenizer import end_token, end_token_id, lacks_vocabulary
from fsdpconv.model.base_hints import advice_on_base
from fsdpconv.model.config import Config, Library
from fsdpconv.model.folders import CONFIG, Folder
from fsdpconv.pipeline.results import Resolved
from fsdpconv.pipeline.vocabulary import validate_tokenizer
from fsdpconv.text import some
from fsdpconv.weights import Kind, Weights

_GENERATION = "generation_config.json"


def gather_assets(weights: Weights, resolved: Resolved, job: Job) -> Assets:
    # An adapter is loaded on top of a base model, which brings the config, and can bring the tokenizer.
    config = None if weights.kind is Kind.ADAPTER else weights.config
    if config and config.library is Library.DIFFUSERS:
        report_foreign_links(files := {CONFIG: config_file(config, job.folders)}, job.notes)
        return files
    files = collect(
        job.folders, config, job.notes, job.tokenizer, resolved.modules.encoder if resolved.modules else None
    )
    report_foreign_links(files, job.notes)
    is_sound = _all_parse(files, job)
    if weights.kind is not Kind.ADAPTER:
        _report_what_is_absent(config, resolved, job)
    if is_sound:
        validate_tokenizer(weights, resolved.lora, job)
        if _GENERATION in files:
            files[_GENERATION] = _stopping_at_the_end_token(files[_GENERATION], weights, job.tokenizer_home, job)
    return files


def _all_parse(files: Assets, job: Job) -> bool:
    is_sound = True
    for name, file in files.items():
        if name.endswith(".json") and (is_asset(name) or "/" in name):
            try:
                json.loads(file.contents if isinstance(file.contents, bytes) else file.contents.read())
            except (ValueError, RecursionError) as error:
                is_sound = False
                job.notes.report(
                    Code.SIDE_FILE,
                    f"{name} in {file.origin} is not valid JSON ({error}), so it may have been cut short.",
                    "Copy it again. For a tokenizer's file, you can also name a whole tokenizer with --tokenizer.",
                )
    return is_sound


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


def _stopping_at_the_end_token(generation: Asset, weights: Weights, tokenizer: Folder | None, job: Job) -> Asset:
    """A model that was trained to end with another token than its base would otherwise not stop."""
    if not isinstance(generation.contents, bytes):
        return generation
    ends = []
    if weights.config and "eos_token_id" in job.options.fields_set:
        ends += _listed(weights.config.text.get("eos_token_id"))
    is_the_bases = job.base is not None and generation.origin == job.base.name
    if tokenizer and (tokenizer is job.tokenizer or (is_the_bases and _ends_otherwise(tokenizer, job))):
        ends += _listed(end_token_id(tokenizer))
    fields = jsonfile.parse_object(generation.contents, _GENERATION)
    stops = _listed(fields.get("eos_token_id"))
    added = [token for token in dict.fromkeys(ends) if token not in stops]
    if not (stops and added):
        return generation
    job.notes.tell(f"The model ends a text with token {some(map(str, added))}, so {_GENERATION} now stops there too.")
    return generation._replace(contents=jsonfile.render(fields | {"eos_token_id": [*added, *stops]}))


def _ends_otherwise(tokenizer: Folder, job: Job) -> bool:
    """Whether it is the run's own, with another end token than the base's. This parses no vocabulary."""
    return tokenizer.beside_checkpoint and end_token(tokenizer) != end_token(job.folders[-1])


def _listed(ids: object) -> list[int]:
    return [each for each in (ids if isinstance(ids, list) else [ids]) if type(each) is int]
