"""The little that can be said of a model that nobody knows: whether its embedding agrees with its config."""

from fsdpconv.errors import DamagedError
from fsdpconv.model import roles
from fsdpconv.model.config import Config
from fsdpconv.tensors.lazy import Tensors

# A config with one of these gives the embedding sizes of its own.
_OWN_SIZES = (
    "word_embed_proj_dim",
    "embedding_size",
    "embedding_dim",
    "input_embedding_size",
    "embedding_rank",
    "padded_vocab_size",
    "additional_vocab_size",
    "num_codebooks",
)


def with_vocabulary_of(tensors: Tensors, config: Config) -> Config:
    """Takes an embedding with more rows for added tokens, and refuses one with fewer or of another width."""
    name = roles.main_embedding(tensors)
    width, vocabulary = config.number("hidden_size", "n_embd", "d_model"), config.number("vocab_size")
    if not (name and width and vocabulary) or len(tensors[name].shape) != 2 or config.text.keys() & _OWN_SIZES:
        return config
    rows, columns = tensors[name].shape
    heads = [tensor for key, tensor in tensors.items() if roles.is_head(key) and tensor.shape[1:] == (width,)]
    if columns != width or rows < vocabulary or (rows > vocabulary and any(head.shape[0] != rows for head in heads)):
        raise DamagedError(
            f"{name} has the shape {[rows, columns]}, but config.json from {config.origin} gives "
            f"{[vocabulary, width]}. If the config is wrong, correct it with --model or --set-config. Otherwise these "
            "are only some ranks' shards."
        )
    return config if rows == vocabulary else config.with_vocabulary(rows)
