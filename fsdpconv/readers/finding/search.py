"""Lists every candidate in or around the places that were given as SRC."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce

from fsdpconv.containers.torch_file import has_torch_magic
from fsdpconv.errors import SourceError
from fsdpconv.readers.dcp.format import is_own_result
from fsdpconv.readers.finding.hints import is_named_as_state, names_a_step, step_names
from fsdpconv.readers.format import Candidate
from fsdpconv.readers.formats import FORMATS, candidates_in
from fsdpconv.readers.series.file_names import is_i_of_n, is_worker_folder, names_a_rank
from fsdpconv.regexes import regex
from fsdpconv.storage.base import Place
from fsdpconv.text import natural

_DEEPEST = 5
# A sentence-transformers model's later modules, which are read along with its transformer, and its exported copies.
_MODULE_FOLDER = regex(r"[1-9][0-9]*_[A-Z]\w*|onnx|openvino")
_SKIPPED_FOLDERS = ("__MACOSX", "__pycache__", "wandb", "lost+found", "node_modules", "site-packages")


def search(sources: Sequence[Place]) -> list[Candidate]:
    """Several sources are the pieces of one checkpoint, so a candidate that has its like in an earlier one joins it."""
    found: list[Candidate] = []
    for source in sources:
        earlier = len(found)
        for candidate in _candidates_at(source):
            match = _counterpart(candidate, found[:earlier])
            if match is None:
                found.append(candidate)
            else:
                found[found.index(match)] = _joined(match, candidate)
    return [candidate.format.narrowed(candidate) for candidate in found]


def holds_shards(folder: Place, *, but_ours: bool = False) -> bool:
    """Whether DCP or rank files lie in the folder or just below it. The steps in a run's folder do not count."""
    subfolders, names = folder.listing()
    found = candidates_in(folder, names, subfolders)
    for name in subfolders:
        if is_searched(name) and not names_a_step(name):
            found += candidates_in(folder / name, (folder / name).listing_if_allowed()[1])
    return any(_is_sharded_checkpoint(each) and not (but_ours and is_own_result(each)) for each in found)


def _is_sharded_checkpoint(candidate: Candidate) -> bool:
    if candidate.whole_folder:
        return True
    return candidate.sharded and (names_a_rank(candidate.files[0]) or not is_named_as_state(candidate))


def _candidates_at(source: Place) -> list[Candidate]:
    if source.is_dir() and (owners := _owners(source)):
        found = owners
    elif source.is_dir():
        found = _join_siblings(list(_walk(source, (), {source.identity()})))
    elif source.is_file():
        found = [each for each in _owners(source.parent) if str(source) in map(str, each.files)] or [
            _around_file(source)
        ]
    else:
        raise SourceError(f"{source} does not exist.")
    if not found:
        raise SourceError(
            f"No checkpoint was found in {source}: it has no .metadata, .distcp, .safetensors, .pt or .bin files."
        )
    return found


def _owners(folder: Place) -> list[Candidate]:
    """The checkpoint one level up that the folder is a part of, as `zero` is of a universal one."""
    if not any(format.owns_subfolder(folder.name) for format in FORMATS):
        return []
    subfolders, names = folder.parent.listing_if_allowed()
    around = candidates_in(folder.parent, names, subfolders)
    return [candidate for candidate in around if candidate.format.owns_subfolder(folder.name)]


def is_searched(folder_name: str) -> bool:
    return not folder_name.startswith(".") and folder_name not in _SKIPPED_FOLDERS


def _walk(folder: Place, subpath: tuple[str, ...], seen: set[str]) -> Iterator[Candidate]:
    subfolders, names = folder.listing_if_allowed() if subpath else folder.listing()
    for candidate in candidates_in(folder, names, subfolders):
        subfolders = [name for name in subfolders if not candidate.format.owns_subfolder(name)]
        yield replace(candidate, subpath=subpath)
    if len(subpath) == _DEEPEST:
        return
    if "modules.json" in names:
        subfolders = [name for name in subfolders if not _MODULE_FOLDER.fullmatch(name)]
    children = [folder / name for name in sorted(subfolders, key=natural) if is_searched(name)]
    # Real folders before links, so that `latest` is not counted as a second checkpoint.
    for child in sorted(children, key=lambda child: not child.identity().endswith(child.name)):
        if child.identity() not in seen:
            seen.add(child.identity())
            yield from _walk(child, (*subpath, child.name), seen)


def _around_file(file: Place) -> Candidate:
    """The candidate that a file belongs to."""
    for candidate in candidates_in(file.parent, file.parent.listing_if_allowed()[1] or [file.name]):
        if candidate.index and candidate.index.name == file.name:
            return candidate
        for member in candidate.files:
            if member.name == file.name:
                return replace(candidate, named=(member,))
    opened = file.open()
    # torch.save writes a zip archive too, whose first member is its pickle.
    archive = re.search(r"\.(tar)(\.gz)?$|\.(zip)$", file.name)
    if archive and (b"data.pkl" not in opened.read(0, 256) if archive[3] else not has_torch_magic(opened)):
        raise SourceError(f"{file} is an archive. Unpack it, or pass {archive[1] or archive[3]}://::{file} as SRC.")
    opened.refuse_lfs_pointer()
    for format in FORMATS:
        if format.recognises and format.recognises(opened):
            return Candidate(format, file.name, [file.parent], [file], sharded=False, named=(file,))
    raise SourceError(f"{file} is no checkpoint file. Pass the folder that the trainer saved.")


def _kind(candidate: Candidate) -> tuple[object, ...]:
    """Equal for candidates that could be pieces of one checkpoint."""
    return candidate.format, candidate.pattern, is_named_as_state(candidate)


def _counterpart(candidate: Candidate, earlier: list[Candidate]) -> Candidate | None:
    """The one candidate of an earlier source that this one continues."""
    alike = [other for other in earlier if _kind(other) == _kind(candidate)]
    matches = [other for other in alike if other.subpath == candidate.subpath]
    if not matches:
        matches = [other for other in alike if step_names(other) == step_names(candidate)]
    return matches[0] if len(matches) == 1 else None


def _joined(first: Candidate, second: Candidate) -> Candidate:
    already_named = {str(file) for file in first.named}
    named = (*first.named, *(file for file in second.named if str(file) not in already_named))
    joined = replace(first, named=named, index=first.index or second.index)
    if second.folders[0].identity() in {folder.identity() for folder in first.folders}:
        return joined
    return replace(joined, folders=first.folders + second.folders, files=first.files + second.files)


def _join_siblings(candidates: list[Candidate]) -> list[Candidate]:
    """Join folders that are named for ranks or nodes, or whose files complement each other."""
    siblings: dict[tuple[object, ...], list[Candidate]] = defaultdict(list)
    for candidate in candidates:
        # A folder that is named by a bare number may be a step or a node.
        steps = tuple(name for name in step_names(candidate) if not name.isdigit())
        siblings[_kind(candidate), len(candidate.subpath), steps].append(candidate)
    return [reduce(_joined, group) for alike in siblings.values() for group in _checkpoints_among(alike)]


def _checkpoints_among(siblings: list[Candidate]) -> list[list[Candidate]]:
    names = [file.name for candidate in siblings for file in candidate.files if file.name != ".metadata"]
    is_spread_out = siblings[0].sharded or all(map(is_i_of_n, names))
    if is_spread_out and len(set(names)) == len(names):
        return [siblings]
    groups: dict[tuple[str, ...], list[Candidate]] = defaultdict(list)
    for candidate in siblings:
        masked = tuple("*" if is_worker_folder(name) else name for name in candidate.subpath)
        groups[masked].append(candidate)
    return list(groups.values())
