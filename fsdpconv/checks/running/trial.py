"""check --run: the loss on a passage, beside chance and beside the base model's."""

from __future__ import annotations

import math
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from fsdpconv.checks.running.model import Pass, continuation, distances, run_once, streamed_model
from fsdpconv.checks.running.report import RunReport
from fsdpconv.codes import Code
from fsdpconv.errors import Error, UnsupportedError, UsageError
from fsdpconv.job import Job
from fsdpconv.model.assets.collection import collect
from fsdpconv.model.assets.tokenizer import tokenizer_home
from fsdpconv.model.config import Config, Library
from fsdpconv.model.meta import quietly
from fsdpconv.notes import Notes, Remark
from fsdpconv.pipeline.dequantizing import values_of
from fsdpconv.quantization.detection import quantized
from fsdpconv.quantization.methods import method_of
from fsdpconv.tensors.lazy import Tensors
from fsdpconv.weights import Weights

_MOST_TOKENS = 1024
_NEW_TOKENS = 32
# Fractions of the loss of guessing.
_NEAR_CHANCE, _WELL_BELOW_CHANCE = 0.85, 0.7
_WELL_ABOVE_BASE = 0.5
_WIDE = 0.35
_CAUSES = "Check --model and --trainer: tensors of one shape may be swapped, or rows may be in another order."


def run_trial(weights: Weights, job: Job, text: str | None, prompt: str | None) -> RunReport:
    """Raises UnsupportedError, with the reason as a clause, if the model cannot be run."""
    config = weights.config
    if config is None or config.library is not Library.TRANSFORMERS:
        raise UnsupportedError("there is no config.json of transformers; name the base model with --model")
    try:
        with quietly():
            return _Trial(job, config).run(values_of(weights), text, prompt)
    except (Error, MemoryError):
        raise
    except Exception as error:  # Model code can raise anything.
        detail = " ".join(str(error).split())[:200]
        raise UnsupportedError(f"{config.class_name} does not run on text alone, on a CPU ({detail})") from error


class _Trial:
    def __init__(self, job: Job, config: Config) -> None:
        self._job, self._config = job, config

    def run(self, tensors: Tensors, text: str | None, prompt: str | None) -> RunReport:
        model = self._model(tensors, self._config)
        tokenizer = self._tokenizer()
        ids = self._ids(tokenizer, Path(__file__).with_name("passage.txt").read_text() if text is None else text)
        own, base = run_once(model, ids), self._base_pass(ids)
        apart = distances(own, base) if base else {}
        report = RunReport(
            tokens=len(ids),
            loss=own.loss,
            chance=own.chance,
            base_loss=base.loss if base else None,
            parting_layer=next((name for name, distance in apart.items() if not distance < _WIDE), None),
        )
        if prompt is not None:
            report = replace(report, prompt=prompt, continuation=self._answer(model, tokenizer, prompt))
        _judge(report, self._job.notes)
        return report

    def _model(self, tensors: Tensors, config: Config) -> Any:
        if quantized(tensors):
            raise UnsupportedError(f"its weights are quantized in {method_of(config.quantization or {})}")
        trusts = self._job.options.trust_remote_code
        return streamed_model(
            tensors, config.without_quantization(), self._job.home_of(config), trust_remote_code=trusts
        )

    def _tokenizer(self) -> Any:
        """The one that a conversion would write."""
        job = self._job
        if tokenizer_home([job.tokenizer] if job.tokenizer else job.folders) is None:
            raise UnsupportedError("no tokenizer was found; name one with --tokenizer or --model")
        with tempfile.TemporaryDirectory() as folder:
            for name, file in collect(job.folders, self._config, Notes(quiet=True), job.tokenizer).items():
                Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
                Path(folder, name).write_bytes(
                    file.contents if isinstance(file.contents, bytes) else file.contents.read()
                )
            return _load_tokenizer(folder, job.options.trust_remote_code)

    def _room(self) -> int:
        return min(
            _MOST_TOKENS, self._config.number("max_position_embeddings", "n_positions", "max_seq_len") or _MOST_TOKENS
        )

    def _ids(self, tokenizer: Any, text: str) -> list[int]:
        ids: list[int] = tokenizer(text[: 100 * _MOST_TOKENS]).input_ids
        if len(ids) < 2:
            raise UsageError("--text has fewer than two tokens, so there is nothing to predict.")
        if len(ids) > self._room():
            self._job.notes.tell(f"Only the first {self._room():,} tokens of the text were run.")
        if max(ids := ids[: self._room()]) >= (self._config.number("vocab_size") or math.inf):
            raise UnsupportedError("the tokenizer has tokens that the model lacks; name its own with --tokenizer")
        return ids

    def _base_pass(self, ids: list[int]) -> Pass | None:
        job = self._job
        config = job.base_config
        if config is None or not (tensors := job.base_tensors()):
            return None
        try:
            if not config.class_name:
                config = config.with_field(("architectures",), [self._config.class_name])
            return run_once(self._model(tensors, config), ids)
        except (UnsupportedError, IndexError) as error:  # It may lack tokens that were added.
            job.notes.tell(f"The weights of --model could not be run for comparison: {str(error).rstrip('.')}.")
            return None

    def _as_chat(self, tokenizer: Any, prompt: str) -> str | None:
        try:
            turns = [{"role": "user", "content": prompt}]
            return str(tokenizer.apply_chat_template(turns, add_generation_prompt=True, tokenize=False))
        except Exception as error:  # A template can raise anything.
            self._job.notes.report(
                Code.NOT_RUN, f"The chat template refuses the prompt ({str(error)[:200]}), so it was given as it is."
            )
            return None

    def _answer(self, model: Any, tokenizer: Any, prompt: str) -> str:
        chat = self._as_chat(tokenizer, prompt) if tokenizer.chat_template else None
        ids = tokenizer(chat or prompt, add_special_tokens=not chat).input_ids
        if not 0 < len(ids) < self._room():
            raise UsageError(f"--prompt must have from 1 to {self._room() - 1:,} tokens, and has {len(ids):,}.")
        homes = [folder for folder in self._job.folders if "generation_config.json" in folder.names]
        stated = homes[0].read_json("generation_config.json").get("eos_token_id") if homes else None
        stops = [
            each
            for each in (*(stated if isinstance(stated, list) else [stated]), tokenizer.eos_token_id)
            if type(each) is int
        ]
        tokens = continuation(model, ids, min(_NEW_TOKENS, self._room() - len(ids)), stops)
        return str(tokenizer.decode(tokens, skip_special_tokens=True))


def _load_tokenizer(folder: str, trust_remote_code: bool) -> Any:
    import transformers

    try:
        return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
    except ValueError as error:
        if "TokenizersBackend" not in str(error):
            raise
        # That is transformers 5's name for this class of transformers 4.
        return transformers.PreTrainedTokenizerFast.from_pretrained(folder)


def _judge(report: RunReport, notes: Notes) -> None:
    loss, base, chance = report.loss, report.base_loss, report.chance
    where = f" The hidden states first part widely at {report.parting_layer}." if report.parting_layer else ""
    if not math.isfinite(loss):
        notes.report(Code.LOSS, f"The loss is {loss}: values overflow, or are not numbers.{where}")
    elif loss >= _NEAR_CHANCE * chance and base is not None and base <= _WELL_BELOW_CHANCE * chance:
        message = f"The loss is {loss:.2f}, about that of guessing or worse, where the base model's is {base:.2f}."
        notes.report(Code.LOSS, f"{message}{where}", _CAUSES)
    elif base is not None and loss > base + _WELL_ABOVE_BASE:
        message = (
            f"The loss is {loss:.2f}, well above the base model's {base:.2f}.{where} Narrow training does that too."
        )
        notes.remarks.append(Remark(Code.LOSS.value, None, f"{message} {_CAUSES}"))
    elif loss >= _NEAR_CHANCE * chance and base is None:
        message = f"The loss is {loss:.2f}, about that of guessing or worse: untrained, damaged or not for English."
        notes.remarks.append(Remark(Code.LOSS.value, None, f"{message} The weights of --model would tell which."))
