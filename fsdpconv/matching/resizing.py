"""The changes that training makes to a model's sizes, and not to its base model's config: tokens, and labels."""

from collections.abc import Callable, Iterator
from functools import partial

from fsdpconv.errors import DamagedError
from fsdpconv.matching.architecture import Architecture
from fsdpconv.matching.match import KeyComparison
from fsdpconv.model import roles
from fsdpconv.model.config import Config, FieldPath
from fsdpconv.tensors.lazy import Tensors

Resizing = Callable[[Config, Architecture, KeyComparison], Config | None]
"""Gives a config that may end some of the conflicts, or None."""

_MOST_LABELS = 1 << 20
_MOST_EXPERTS = 1024
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")


def resizings(config: Config) -> Iterator[Resizing]:
    yield _with_vocabulary
    for key, section in config.fields.items():
        if isinstance(section, dict) and "vocab_size" in section and (key,) != config.text_path:
            yield partial(_with_field_grown, (key, "vocab_size"))
    if "decoder_vocab_size" in config.fields:
        yield partial(_with_field_grown, ("decoder_vocab_size",))
    if config.text.keys().isdisjoint(_EXPERT_COUNTS):
        yield from (partial(_with_experts, field) for field in _EXPERT_COUNTS)
    yield _with_labels


def _surpluses(architecture: Architecture, comparison: KeyComparison) -> dict[str, int]:
    """For each tensor that is of another size along just one axis, by how much."""
    found = {}
    for name, shape in comparison.mismatched_keys.items():
        wanted = architecture.parameters[name].shape if name in architecture.parameters else ()
        differences = [size - want for size, want in zip(shape, wanted, strict=False) if size != want]
        if len(shape) == len(wanted) and len(differences) == 1:
            found[name] = differences[0]
    return found


def _with_vocabulary(config: Config, architecture: Architecture, comparison: KeyComparison) -> Config | None:
    """A speech model has no embedding, and shows its vocabulary in its head."""
    embedding, surpluses = architecture.embedding, _surpluses(architecture, comparison)
    tables = [name for name in surpluses if embedding in (name, architecture.ties.get(name))] or list(surpluses)
    stated = config.number("vocab_size")
    if stated is None and embedding in architecture.parameters:
        stated = architecture.parameters[str(embedding)].shape[0]
    size = stated + surpluses[tables[0]] if stated and tables else 0
    if size < 1:
        return None
    # transformers would not build that. `validate` reports the field that is gone.
    padding = config.number("pad_token_id")
    config = config.with_field((*config.text_path, "pad_token_id"), None) if padding and padding >= size else config
    return config.with_vocabulary(size)


def _with_field_grown(
    path: FieldPath, config: Config, architecture: Architecture, comparison: KeyComparison
) -> Config | None:
    stated = (config.fields[path[0]] if len(path) > 1 else config.fields)[path[-1]]
    surplus = next(iter(_surpluses(architecture, comparison).values()), 0)
    return (
        config.with_field(path, stated + surplus) if surplus and type(stated) is int and stated + surplus > 0 else None
    )


def _with_experts(field: str, config: Config, architecture: Architecture, comparison: KeyComparison) -> Config | None:
    """For a config that does not say how many there are, and so contradicts nothing."""
    shapes = comparison.mismatched_keys | comparison.short_stacks
    counts = {shape[0] for name, shape in shapes.items() if ".experts." in name and len(shape) == 3}
    is_plausible = len(counts) == 1 and max(counts) <= _MOST_EXPERTS
    return config.with_field((*config.text_path, field), max(counts)) if is_plausible else None


def _with_labels(config: Config, architecture: Architecture, comparison: KeyComparison) -> Config | None:
    surpluses = _surpluses(architecture, comparison)
    if not surpluses or len(surpluses) < len(comparison.mismatched_keys):
        return None
    count = config.label_count + min(surpluses.values(), key=abs)
    return config.with_labels(count) if 0 < count <= _MOST_LABELS else None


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
