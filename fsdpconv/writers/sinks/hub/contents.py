"""Which files of a folder are the model, once the folder is shown to be whole."""

import re
from pathlib import Path

from fsdpconv import jsonfile
from fsdpconv.codes import Code
from fsdpconv.containers.safetensors_file import open_safetensors
from fsdpconv.errors import DamagedError
from fsdpconv.lora.adapter_config import without_secret_base
from fsdpconv.lora.settings import DIFFUSERS_FILE
from fsdpconv.model.assets.collection import collect
from fsdpconv.model.assets.file import copy_of, report_foreign_links
from fsdpconv.model.base_model import published_weights, tensors_of
from fsdpconv.model.folders import Folder, find_config
from fsdpconv.model.sentence_transformer import MODULES, SentenceTransformerFolder, find_sentence_transformer
from fsdpconv.notes import Notes
from fsdpconv.readers.finding.hints import is_named_as_by_product
from fsdpconv.readers.format import Candidate
from fsdpconv.readers.formats import candidates_in
from fsdpconv.readers.series.file_names import is_i_of_n
from fsdpconv.regexes import regex
from fsdpconv.storage.base import Place
from fsdpconv.text import some
from fsdpconv.writers.layouts.layout import (
    ADAPTER,
    ADAPTER_CONFIG,
    DIFFUSERS_INDEX,
    DIFFUSERS_SINGLE,
    is_weight_file,
)

CARD = "README.md"
_LICENCE = regex(r"(LICEN[CS]E|NOTICE)([-_](MODEL|CODE|DATA|WEIGHTS|APACHE|MIT))?(\.(md|txt|rst))?", re.IGNORECASE)


def is_converted(folder: Place) -> bool:
    names = folder.listing()[1] if not folder.remote and folder.is_dir() else []
    return any(is_weight_file(name) and ".safetensors" in name for name in names)


def model_files(folder: Place, notes: Notes) -> dict[str, bytes | Path]:
    """The weights, what a loader opens beside them, the card and the licence."""
    listed = Folder(folder, str(folder), True)
    weights = _weights(folder, [name for name in listed.names if is_weight_file(name)])
    config, encoder = find_config([listed]), find_sentence_transformer([listed])
    sides = collect([listed], config, Notes(quiet=True), encoder=encoder)
    if encoder:
        weights += _weights_of_modules(encoder)
    if not (config or encoder or {ADAPTER, DIFFUSERS_FILE} & set(weights)):
        notes.report(Code.NO_CONFIG, f"{folder} has no config.json, so from_pretrained will not open the repository.")
    sides |= {name: copy_of(name, listed) for name in listed.names if name == CARD or _LICENCE.fullmatch(name)}
    sides |= {name: copy_of(name, listed) for name in weights if name.endswith(".json")}
    if ADAPTER_CONFIG in sides and (fields := listed.read_json(ADAPTER_CONFIG)) != without_secret_base(fields):
        sides[ADAPTER_CONFIG] = sides[ADAPTER_CONFIG]._replace(contents=jsonfile.render(without_secret_base(fields)))
    report_foreign_links(sides, notes)
    files: dict[str, bytes | Path] = {name: Path(str(folder / name)) for name in (*weights, *sides)}
    files |= {name: file.contents for name, file in sides.items() if isinstance(file.contents, bytes)}
    sent = {*files, *(file.partition("/")[0] for file in files)}
    if skipped := [name for name in (*listed.names, *sorted(listed.subfolders)) if name not in sent]:
        notes.tell(f"Left out, as no part of the model: {some(skipped)}.")
    return dict(sorted(files.items()))


def _weights(folder: Place, names: list[str]) -> list[str]:
    candidates = candidates_in(folder, names)
    for candidate in candidates:
        if problems := candidate.read().problems:
            raise problems[0]
    choices = [candidate for candidate in candidates if not is_named_as_by_product(candidate)]
    if len(choices) > 1:
        raise DamagedError(
            f"{folder} holds several sets of weights ({some(c.place.name for c in choices)}), and loaders differ "
            "in which they take. Remove the stale one.",
            Code.SEVERAL_MODELS,
        )
    if ADAPTER in names and ADAPTER_CONFIG not in names:
        raise DamagedError(f"{folder} has {ADAPTER} but no {ADAPTER_CONFIG}.")
    return [name for candidate in candidates for name in _files_of(candidate)] + [ADAPTER_CONFIG] * (ADAPTER in names)


def _files_of(candidate: Candidate) -> list[str]:
    folder = candidate.folders[0]
    if candidate.index:
        return _indexed_files(folder, candidate.index.name)
    if is_i_of_n(candidate.files[0].name) and not is_named_as_by_product(candidate):
        raise DamagedError(f"{folder} has shards but no index. Convert it again to get one.")
    return [file.name for file in candidate.files]


def _weights_of_modules(encoder: SentenceTransformerFolder) -> list[str]:
    names = []
    for module in encoder.later:
        weights = published_weights(encoder.home.place / module.path)
        if tensors_of(weights) and weights:
            names += [f"{module.path}/{file.name}" for file in weights.files]
        elif module.kind == "Dense":
            raise DamagedError(f"{encoder.home.label} lacks the weights of {module.path}. Convert it again.")
    return names


def _indexed_files(folder: Place, index: str) -> list[str]:
    promised = (folder / index).open().read_json()["weight_map"]
    for shard in sorted(set(promised.values())):
        held = open_safetensors((folder / shard).open()).tensors.keys()
        if wrong := held ^ {name for name, home in promised.items() if home == shard}:
            raise DamagedError(
                f"{index} and {shard} in {folder} disagree about {some(sorted(wrong))}. Convert it again."
            )
    return [index, *set(promised.values())]


def model_card(files: list[str], repo_id: str) -> bytes:
    libraries = {MODULES: "sentence-transformers", DIFFUSERS_FILE: "diffusers", DIFFUSERS_INDEX: "diffusers"}
    libraries |= {DIFFUSERS_SINGLE: "diffusers", ADAPTER: "peft"}
    library = next((library for name, library in libraries.items() if name in files), "transformers")
    kind = "A LoRA adapter" if {ADAPTER, DIFFUSERS_FILE} & set(files) else "Model weights"
    title = repo_id.rpartition("/")[2]
    return f"---\nlibrary_name: {library}\n---\n\n# {title}\n\n{kind} in safetensors format.\n".encode()
