"""PEFT's trainable tokens: some rows of an embedding, trained whole."""

from fsdpconv.errors import DamagedError
from fsdpconv.lora.model import AdaptedModel
from fsdpconv.lora.settings import Settings
from fsdpconv.lora.split import PeftTensors
from fsdpconv.tensors import views
from fsdpconv.tensors.assembled import concatenate
from fsdpconv.tensors.computed import Cast
from fsdpconv.tensors.lazy import LazyTensor, Tensors


def with_trained_rows(tensors: Tensors, peft: PeftTensors, settings: Settings, model: AdaptedModel | None) -> Tensors:
    """A tied head gets the embedding's rows, unless the config gives it some of its own."""
    indices = {module: rows for module in peft.tokens if (rows := settings.token_indices(module)) is not None}
    if peft.tokens and not indices:
        raise DamagedError(f"trainable_token_indices in {settings.origin} does not name {next(iter(peft.tokens))}.")
    followers: dict[str, str] = {}
    for module in indices:
        tied = [name for group in (model.tied_groups if model else ()) if f"{module}.weight" in group for name in group]
        names = [*tied, *(f"{other}.weight" for other in peft.tokens if other not in indices)]
        followers |= {name: module for name in names if name in tensors and name not in peft.saved}
    trained = followers | {f"{module}.weight": module for module in indices}
    changed = {
        name: _with_rows(name, tensors.get(name), indices[module], peft.tokens[module])
        for name, module in trained.items()
    }
    return tensors | changed


def _with_rows(name: str, table: LazyTensor | None, indices: list[int], rows: LazyTensor) -> LazyTensor:
    if table is None or rows.shape != (len(indices), *table.shape[1:]) or not table.dtype.castable:
        raise DamagedError(
            f"The trained rows of {name} have the shape {list(rows.shape)}, which does not fit that weight and the "
            f"{len(indices):,} trainable_token_indices. Check --model and --lora-config."
        )
    if not all(0 <= index < table.shape[0] for index in indices):
        raise DamagedError(
            f"trainable_token_indices reach {max(indices):,}, but {name} has {table.shape[0]:,} rows. If tokens were "
            "added, give --model a base whose embedding has been resized."
        )
    rows = rows if rows.dtype is table.dtype else Cast(rows, table.dtype)
    runs, done = [], 0
    for index, position in sorted({index: position for position, index in enumerate(indices)}.items()):
        runs += [views.narrow(table, 0, done, index - done), views.narrow(rows, 0, position, 1)]
        done = index + 1
    runs.append(views.narrow(table, 0, done, table.shape[0] - done))
    return concatenate(name, [(None, run) for run in runs])
