"""The model's number of tokens against the tokenizer's."""

from fsdpconv.codes import Code
from fsdpconv.job import Job
from fsdpconv.lora.merge import Lora
from fsdpconv.model.assets.tokenizer import token_count, tokenizer_home
from fsdpconv.model.config import Config
from fsdpconv.weights import Kind, Weights

# A vocabulary that was padded for speed has a multiple of this, or of a larger power of two.
_PADDED_TO = 8
_NAME_IT = "Name the trained one with --tokenizer."


def validate_tokenizer(weights: Weights, lora: Lora | None, job: Job) -> None:
    """Many embeddings have spare rows, so only a change of size shows anything."""
    if (home := job.tokenizer_home) is None:
        return
    now = _rows(weights, lora)
    reference = job.base_config or weights.config
    before = _stated_size(reference) if reference else None
    # A run that has saved its embedding ran with its tokenizer. Rows from the base model may be too few for that.
    has_bases_rows = job.options.fill_missing or (lora is not None and not lora.tensors.holds_base)
    now = now or (before if has_bases_rows else None)
    if not now or (now == before and home is not job.tokenizer and not (has_bases_rows and home.beside_checkpoint)):
        return
    count = job.token_count
    if home is job.tokenizer or home.beside_checkpoint:
        base = tokenizer_home([folder for folder in job.folders if not folder.beside_checkpoint])
        # Gemma 3 is published with one token more than it has rows.
        if count and count > now and (base is None or now < (before or 0) or count > (token_count(base) or 0)):
            remedy = (
                "These files store no global shape, so the last rank's files are probably missing."
                if job.checkpoint.shapes_inferred
                else _NAME_IT
            )
            message = f"The tokenizer of {home.label} has {count:,} tokens, but the model has only {now:,}."
            job.notes.report(Code.VOCABULARY, message, remedy)
        return
    if before is None or now == count:
        return
    # To add a token and then resize shrinks an embedding that had spare rows, as Qwen's has.
    is_only_padded = count is not None and count < now < before and now % _PADDED_TO == 0
    if not is_only_padded and not (count and before < now < count):
        tokens = f", which has {count:,} tokens" if count else ""
        job.notes.report(
            Code.VOCABULARY,
            f"The vocabulary {'grew' if now > before else 'shrank'} from {before:,} to {now:,}, but the only tokenizer "
            f"is that of {home.label}{tokens}. It lacks whatever was changed for training.",
            f"{_NAME_IT} If rows were only padded, name the base model's there.",
        )


def _stated_size(config: Config) -> int | None:
    """Before it was made to match the tensors."""
    return Config(config.original, config.original, config.origin, config.beside_checkpoint).number("vocab_size")


def _rows(weights: Weights, lora: Lora | None) -> int | None:
    if weights.kind is not Kind.ADAPTER:
        return weights.config.number("vocab_size") if weights.config else None
    # An adapter has the whole embedding if that was trained or resized.
    embedding = lora.model.embedding if lora and lora.model else None
    for name, tensor in weights.tensors.items():
        if embedding and name.replace(".base_layer.", ".").endswith(f".{embedding}"):
            return tensor.shape[0]
    return None
