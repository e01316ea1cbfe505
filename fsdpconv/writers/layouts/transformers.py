"""The folder that transformers' from_pretrained opens."""

from typing import Any

from fsdpconv import jsonfile
from fsdpconv.companions.collection import collect
from fsdpconv.companions.file import Companions
from fsdpconv.companions.tokenizer import end_token_id, token_count, tokenizer_home
from fsdpconv.model import side_files
from fsdpconv.model.base_hints import advice_on_base
from fsdpconv.model.config import Config
from fsdpconv.pipeline.job import Job
from fsdpconv.pipeline.weights import Kind, Weights
from fsdpconv.writers.layouts.diffusers import is_in_pipeline
from fsdpconv.writers.layouts.layout import Layout
from fsdpconv.writers.layouts.safetensors_files import shards_and_index
from fsdpconv.writers.layouts.sentence_transformers import split_modules
from fsdpconv.writers.plan import PlannedFile

_GENERATION = "generation_config.json"


def _weight_files(weights: Weights, job: Job, max_shard_size: int) -> list[PlannedFile]:
    tensors, modules = split_modules(weights)
    return [*modules, *shards_and_index("model", tensors, max_shard_size)]


def _companions(weights: Weights, job: Job) -> Companions:
    if weights.kind is Kind.TRAINING_STATE:
        return {}
    files = collect(job.folders, weights.config, job.notes, job.tokenizer, weights.embedder)
    if weights.config is None and weights.embedder is None:
        advice = advice_on_base(job.folders)
        job.notes.warn(f"No config.json was found, so from_pretrained cannot open the result. {advice}")
    home = tokenizer_home([job.tokenizer] if job.tokenizer else job.folders)
    # A pipeline keeps the tokenizer of its text encoder in a folder of its own.
    if home is None and _reads_tokens(weights) and not is_in_pipeline(job):
        job.notes.warn(
            "No tokenizer was found. Name a folder or Hub id that has one with --tokenizer, or with --model."
        )
    if home and weights.config and not home.beside_checkpoint:
        _warn_of_another_vocabulary(weights.config, home, job)
    if job.tokenizer and (generation := files.get(_GENERATION)) and isinstance(generation.contents, bytes):
        _warn_of_another_end(jsonfile.parse_object(generation.contents, _GENERATION), job.tokenizer, job)
    return files


def _warn_of_another_end(generation: dict[str, Any], tokenizer: side_files.Folder, job: Job) -> None:
    stated, trained = generation.get("eos_token_id"), end_token_id(tokenizer)
    if None not in (stated, trained) and trained not in (stated if isinstance(stated, list) else [stated]):
        job.notes.warn(
            f"The tokenizer ends a text with token {trained}, but {_GENERATION} stops only at {stated}. Add it to "
            "eos_token_id in that file, or generation may not stop."
        )


def _reads_tokens(weights: Weights) -> bool:
    """A model of images or sound has no vocabulary."""
    if weights.config is None or (weights.fit and weights.fit.architecture.embedding):
        return True
    return weights.fit is None or "vocab_size" in jsonfile.inline(weights.config.fields)


def _warn_of_another_vocabulary(config: Config, home: side_files.Folder, job: Job) -> None:
    """For a tokenizer that the run did not save. Many embeddings are padded, so a smaller one alone shows nothing."""
    now = config.number("vocab_size")
    if not now:
        return
    if home is job.tokenizer:
        if (count := token_count(home) or 0) > now:
            job.notes.warn(f"--tokenizer {home.label} has {count:,} tokens, but the model has only {now:,}.")
        return
    base_config = side_files.find_config([home])
    before = base_config and base_config.number("vocab_size")
    if before and now > before and (token_count(home) or 0) <= before:
        job.notes.warn(
            f"The vocabulary grew from {before:,} to {now:,}, but the only tokenizer is that of {home.label}. It lacks "
            "any tokens and chat template that were added for training. Name the trained one with --tokenizer."
        )


TRANSFORMERS = Layout(lambda weights: True, _weight_files, _companions)
