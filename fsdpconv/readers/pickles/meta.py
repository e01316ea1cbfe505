"""The consolidated.NN.pth of Meta's Llama releases, each of which has one tensor-parallel slice of every matrix."""

from fsdpconv.readers.checkpoint import Checkpoint
from fsdpconv.regexes import regex
from fsdpconv.tensors.assembled import concatenate
from fsdpconv.tensors.copies import Copies

_FILE = regex(r".*\bconsolidated\.[0-9]{2}\.pth")
_BY_ROWS = regex(r"output\.weight|layers\.\d+\.(attention\.w[qkv]|feed_forward\.w[13])\.weight")
_BY_COLUMNS = regex(r"layers\.\d+\.(attention\.wo|feed_forward\.w2)\.weight")
_EMBEDDING = "tok_embeddings.weight"


def join_slices(checkpoint: Checkpoint) -> None:
    tensors, norm = checkpoint.tensors, checkpoint.tensors.get(("norm.weight",))
    is_metas = all(map(_FILE.fullmatch, checkpoint.rank_files.values())) and (_EMBEDDING,) in tensors
    if not is_metas or norm is None or sorted(checkpoint.rank_files) != list(range(checkpoint.files)):
        return
    for path, tensor in tensors.items():
        name = str(path[-1])
        if not isinstance(tensor, Copies) or len(tensor.shape) != 2:
            continue
        # Llama 3 cuts the embedding by rows, and earlier ones by columns.
        is_narrow_embedding = name == _EMBEDDING and tensor.shape[1:] != norm.shape
        if _BY_COLUMNS.fullmatch(name) or is_narrow_embedding:
            tensors[path] = concatenate(name, tensor.copies, axis=1)
        elif _BY_ROWS.fullmatch(name) or name == _EMBEDDING:
            tensors[path] = concatenate(name, tensor.copies)
    checkpoint.shapes_inferred = checkpoint.files > 1
