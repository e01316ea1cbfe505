"""Which files of a folder are the model, once the folder is shown to be whole."""

import shlex

from fsdpconv.companions.collection import collect
from fsdpconv.containers.safetensors_file import open_safetensors
from fsdpconv.errors import DamagedError, Error, SourceError
from fsdpconv.model import side_files
from fsdpconv.notes import Notes
from fsdpconv.readers.finding.locate import locate
from fsdpconv.readers.formats import candidates_in
from fsdpconv.storage.base import Place
from fsdpconv.text import some
from fsdpconv.writers.layouts.layout import ADAPTER, ADAPTER_CONFIG, INDEX, SINGLE, is_weight_file

CARD = "README.md"


def model_files(folder: Place, notes: Notes) -> list[str]:
    if folder.remote or not folder.is_dir():
        raise SourceError(f"{folder} is not a local folder.")
    listed = side_files.Folder(folder, str(folder), True)
    weights = _weights(folder, [name for name in listed.names if is_weight_file(name)])
    config = side_files.find_config([listed], notes)
    sides = collect([listed], config, Notes(quiet=True))
    if not config and ADAPTER not in weights:
        notes.warn(f"{folder} has no config.json, so from_pretrained will not open the repository.")
    papers = [
        name for name in listed.names if name == CARD or name.upper().startswith(("LICENSE", "LICENCE", "NOTICE"))
    ]
    files = sorted({*weights, *sides, *papers})
    sent = {*files, *(file.partition("/")[0] for file in files)}
    if skipped := [name for name in (*listed.names, *sorted(listed.subfolders)) if name not in sent]:
        notes.tell(f"Left out, as no part of the model: {some(skipped)}.")
    return files


def _weights(folder: Place, names: list[str]) -> list[str]:
    if not any(name.endswith(".safetensors") for name in names) and INDEX not in names:
        raise _not_converted(folder)
    candidates = candidates_in(folder, names)
    if len(candidates) > 1:
        raise DamagedError(
            f"{folder} holds several sets of weights ({some(c.place.name for c in candidates)}), and loaders differ "
            "in which they take. Remove the stale one."
        )
    checkpoint = candidates[0].read()
    if checkpoint.problems:
        raise checkpoint.problems[0]
    if ADAPTER in names:
        if ADAPTER_CONFIG not in names:
            raise DamagedError(f"{folder} has {ADAPTER} but no {ADAPTER_CONFIG}.")
        return [ADAPTER, ADAPTER_CONFIG]
    if INDEX not in names:
        if SINGLE not in names:
            raise DamagedError(f"{folder} has shards but no {INDEX}. Convert it again to get one.")
        return [SINGLE]
    return _indexed_files(folder)


def _not_converted(folder: Place) -> SourceError:
    try:
        locate([folder], Notes(quiet=True))
    except SourceError:
        return SourceError(f"{folder} holds no model: there is no {SINGLE}, index or adapter in it.")
    except Error:
        pass  # The conversion will say what is wrong with it.
    return SourceError(
        f"{folder} is not converted. Run `fsdpconv to-safetensors {shlex.quote(str(folder))} OUT`; push OUT."
    )


def _indexed_files(folder: Place) -> list[str]:
    promised = (folder / INDEX).open().read_json()["weight_map"]
    for shard in sorted(set(promised.values())):
        held = open_safetensors((folder / shard).open()).tensors.keys()
        if wrong := held ^ {name for name, home in promised.items() if home == shard}:
            raise DamagedError(
                f"{INDEX} and {shard} in {folder} disagree about {some(sorted(wrong))}. Convert it again."
            )
    return [INDEX, *set(promised.values())]


def model_card(files: list[str], repo_id: str) -> bytes:
    library = "peft" if ADAPTER in files else "transformers"
    kind = "A LoRA adapter" if ADAPTER in files else "Model weights"
    title = repo_id.rpartition("/")[2]
    return f"---\nlibrary_name: {library}\n---\n\n# {title}\n\n{kind} in safetensors format.\n".encode()
