"""Finds the checkpoint in whatever the trainer left."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from fsdpconv.containers.safetensors_file import has_safetensors_magic
from fsdpconv.containers.torch_file import has_torch_magic
from fsdpconv.errors import AmbiguousError, Error, SourceError
from fsdpconv.notes import Notes
from fsdpconv.readers import dcp, pickled, rank_safetensors, safetensors
from fsdpconv.readers.checkpoint import Candidate, Checkpoint
from fsdpconv.readers.file_groups import is_i_of_n, is_worker_folder, names_a_rank
from fsdpconv.readers.subtrees import OPTIMIZER, weight_groups
from fsdpconv.storage.base import Place
from fsdpconv.text import natural, some

FORMATS = (dcp.find, rank_safetensors.find, safetensors.find, pickled.find)

_DEEPEST = 5
_SKIPPED_FOLDERS = ("__MACOSX", "__pycache__", "wandb", "lost+found", "node_modules", "site-packages")
_TRAINING_STATE = re.compile(
    r"(^|[_.-])(optim|optimizers?|schedulers?|rng|random_states?|extra_state|training_args|scaler|sampler|"
    r"data_?loader|custom_checkpoint|dl_state_dict)([_.0-9*-]|$)|^(meta|common|data|data_\*|train_params)\.pt$",
    re.IGNORECASE,
)
_STEP = re.compile(r"(checkpoint|ckpt|step|epoch|iter|iteration|^)[-_=]?[0-9]+", re.IGNORECASE)
_CONSOLIDATED = re.compile(r"(pytorch_|adapter_|full_)?model(_fsdp|_state_dict)?(-\*[-of0-9]*)?\.\w+|consolidated\b.*")


@dataclass
class Located:
    candidate: Candidate
    checkpoint: Checkpoint


def candidates_in(folder: Place, names: list[str]) -> list[Candidate]:
    visible = [name for name in names if not name.startswith("._")]
    return [candidate for find in FORMATS for candidate in find(folder, visible)]


def _is_searched(folder_name: str) -> bool:
    return not folder_name.startswith(".") and folder_name not in _SKIPPED_FOLDERS


def holds_shards(folder: Place) -> bool:
    """Whether DCP or rank files lie in the folder or just below it. The steps in a run's folder do not count."""
    subfolders, names = folder.listing()
    inner = [folder / name for name in subfolders if not _STEP.search(name) and _is_searched(name)]
    found = candidates_in(folder, names) + [c for child in inner for c in candidates_in(child, child.listing()[1])]
    return any(c.whole_folder or (c.sharded and (names_a_rank(c.files[0]) or not _is_state(c))) for c in found)


def _walk(folder: Place, subpath: tuple[str, ...], seen: set[str]) -> Iterator[Candidate]:
    subfolders, names = folder.listing()
    for candidate in candidates_in(folder, names):
        candidate.subpath = subpath
        yield candidate
    # Real folders before links, so that `latest` is not counted as a second checkpoint.
    children = [folder / name for name in sorted(subfolders, key=natural) if len(subpath) < _DEEPEST]
    for child in sorted(children, key=lambda child: not child.identity().endswith(child.name)):
        if _is_searched(child.name) and child.identity() not in seen:
            seen.add(child.identity())
            yield from _walk(child, (*subpath, child.name), seen)


def _around_file(file: Place) -> Candidate:
    """The candidate that a file belongs to."""
    for candidate in candidates_in(file.parent, file.parent.listing()[1] or [file.name]):
        if candidate.index and candidate.index.name == file.name:
            return candidate
        if member := next((place for place in candidate.files if place.name == file.name), None):
            candidate.named = [member]
            return candidate
    opened = file.open()
    opened.refuse_lfs_pointer()
    for recognises, read in ((has_torch_magic, pickled.read), (has_safetensors_magic, safetensors.read)):
        if recognises(opened):
            return Candidate(read, file.name, [file.parent], [file], False, named=[file])
    raise SourceError(f"{file} is no checkpoint file. Pass the folder that the trainer saved.")


def _steps(candidate: Candidate) -> tuple[str, ...]:
    return tuple(name for name in (*candidate.subpath, candidate.pattern) if _STEP.search(name))


def _absorb(whole: Candidate, part: Candidate) -> None:
    known = {folder.identity() for folder in whole.folders}
    if part.folders[0].identity() not in known:
        whole.folders += part.folders
        whole.files += part.files
    whole.named += [file for file in part.named if str(file) not in map(str, whole.named)]
    whole.index = whole.index or part.index


def _join_siblings(candidates: list[Candidate]) -> list[Candidate]:
    """Join folders that are named for ranks or nodes, or whose files complement each other."""
    clusters: dict[tuple[object, ...], list[Candidate]] = defaultdict(list)
    for candidate in candidates:
        kind = (candidate.read, candidate.pattern, _is_state(candidate))
        clusters[*kind, len(candidate.subpath), _named_steps(candidate)].append(candidate)
    joined = []
    for cluster in clusters.values():
        by_subpath: dict[tuple[str, ...], list[Candidate]] = defaultdict(list)
        for candidate in cluster:
            by_subpath[tuple("*" if is_worker_folder(name) else name for name in candidate.subpath)].append(candidate)
        names = [file.name for candidate in cluster for file in candidate.files if file.name != ".metadata"]
        complementary = len(set(names)) == len(names) and (cluster[0].sharded or all(map(is_i_of_n, names)))
        for group in [cluster] if complementary else by_subpath.values():
            for part in group[1:]:
                _absorb(group[0], part)
            joined.append(group[0])
    return joined


def _named_steps(candidate: Candidate) -> tuple[str, ...]:
    """Folders named by a bare number may be steps or nodes."""
    return tuple(name for name in _steps(candidate) if not name.isdigit())


def _label(candidate: Candidate) -> str:
    return candidate.folders[0].name if candidate.whole_folder else candidate.pattern


def _is_state(candidate: Candidate) -> bool:
    """Whether a candidate is named as optimizer, scheduler or RNG state is."""
    inner = candidate.subpath[-1:] if candidate.whole_folder else [candidate.pattern]
    return not candidate.named and any(_TRAINING_STATE.search(name) and "model" not in name for name in inner)


def _gather(sources: Sequence[Place]) -> list[Candidate]:
    found: list[Candidate] = []
    for source in sources:
        if source.is_dir():
            parts = _join_siblings(list(_walk(source, (), {source.identity()})))
        elif source.is_file():
            parts = [_around_file(source)]
        else:
            raise SourceError(f"{source} does not exist.")
        if not parts:
            raise SourceError(
                f"No checkpoint was found in {source}: it has no .metadata, .distcp, .safetensors, .pt or .bin files."
            )
        earlier = list(found)
        for part in parts:
            twins = [
                c for c in earlier if (c.read, c.pattern, _is_state(c)) == (part.read, part.pattern, _is_state(part))
            ]
            twins = [c for c in twins if c.subpath == part.subpath] or [c for c in twins if _steps(c) == _steps(part)]
            if len(twins) == 1:
                _absorb(twins[0], part)
            else:
                found.append(part)
    return found


def _holds_weights(candidate: Candidate) -> bool:
    """A candidate that does not open may be the one that the user wants, so it counts."""
    if candidate.read is pickled.read and not candidate.index:
        first = candidate.files[0].open()
        foreign = first.size >= 32 and not has_torch_magic(first) and not first.is_lfs_pointer()
        if foreign and not _CONSOLIDATED.fullmatch(candidate.pattern):
            return candidate.sharded
    try:
        checkpoint = candidate.read(candidate, Notes(quiet=True))
    except Error:
        return True
    return bool(weight_groups(checkpoint) or checkpoint.problems)


def _without_copies(rivals: list[Candidate], notes: Notes) -> list[Candidate]:
    """Of one step's copies, keep the sharded one; of consolidated ones, the one that transformers would load."""
    sharded = [candidate for candidate in rivals if candidate.sharded]
    safe = [candidate for candidate in rivals if candidate.read is safetensors.read]
    best = sharded or [c for c in safe if _CONSOLIDATED.fullmatch(c.pattern)]
    if len(best) != 1:
        return rivals
    others = [candidate for candidate in rivals if candidate is not best[0]]
    for other in others:
        same_step = _steps(other) == _steps(best[0]) and _CONSOLIDATED.fullmatch(other.pattern)
        same_kind = other.pattern.startswith("adapter") == best[0].pattern.startswith("adapter")
        if not (same_step and (sharded or (same_kind and other.subpath in (best[0].subpath, ("original",))))):
            return rivals
    kind = "sharded checkpoint" if sharded else "safetensors weights"
    notes.tell(f"Took the {kind} in {best[0]}, and not the copy in {some(other.place for other in others)}.")
    return best


def locate(sources: Sequence[Place], notes: Notes, key: str | None = None, output: Place | None = None) -> Located:
    """Read the one checkpoint in `sources`. An earlier result in `output` is no rival."""
    found = _gather(sources)
    if output is not None:
        results = [c for c in found if c.read is safetensors.read and c.folders[0].identity() == output.identity()]
        others = [candidate for candidate in found if candidate not in results]
        found = found if all(map(_is_state, others)) else others
    wants_optimizer = key is not None and OPTIMIZER.search(key.partition(".")[0]) is not None
    optimizers = [
        c for c in found if wants_optimizer and _is_state(c) and OPTIMIZER.search(re.sub(r"\W", "_", _label(c)))
    ]
    rivals = optimizers or [candidate for candidate in found if not _is_state(candidate)] or found
    # Opening every step of a long run just to list them would be slow.
    if len(rivals) > 1 and not optimizers and sum(candidate.sharded for candidate in rivals) < 8:
        rivals = [c for c in rivals if _holds_weights(c)] or rivals[:1]
    if len(rivals) > 1:
        rivals = _without_copies(rivals, notes)
    if len(rivals) > 1:
        places = sorted((str(candidate.place) for candidate in rivals), key=natural)
        listing = "".join(f"\n  {place}" for place in places)
        raise AmbiguousError(f"Found {len(rivals)} checkpoints. Pass the one that you want as SRC:{listing}")
    return Located(rivals[0], rivals[0].read(rivals[0], notes))
