"""The files besides the weights that make a folder runnable, and where each comes from."""

import codecs
import re
from dataclasses import dataclass, field
from typing import Any

from fsdpconv import jsonfile
from fsdpconv.model.base_model import BaseModel
from fsdpconv.model.config import Config
from fsdpconv.notes import Notes
from fsdpconv.readers.format import Candidate
from fsdpconv.storage.base import Place

CONFIG = "config.json"
_VOCABULARY = re.compile(
    r"tokenizer\.json|tekken\.json|(tokenizer|spiece|spm|sentencepiece(\.bpe)?|tiktoken)\.model(\.v\d+)?"
    r"|(\w+_)?vocab(\.\w+|-\w+\.json)|merges\.txt|bpe\.codes|[\w.-]+\.(tiktoken|spm)"
)
_TOKENIZER_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "normalizer.json")
_TEMPLATES = ("chat_template.jinja", "chat_template.json")
_TEMPLATE_FOLDER = "additional_chat_templates"
_SINGLES = (
    "generation_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "processor_config.json",
    "audio_tokenizer_config.json",
)
_SUBFOLDERS = ("huggingface", "hf_metadata", ".hf_metadata", "tokenizer")
_INNER_FOLDER = re.compile(r"pytorch_model(_fsdp)?_\d+|model|sharded|dcp|weights|(rank|node)[-_]?\d+")
_RELATIVE_IMPORT = re.compile(
    rb"^[ \t]*(?:from|import)[ \t]+\.(\w+)|^[ \t]*from[ \t]+\.[ \t]+import[ \t]+\(?([\w ,]+)", re.M
)


def is_side_file(name: str) -> bool:
    return _is_tokenizer_file(name) or name in (CONFIG, *_SINGLES)


def _is_tokenizer_file(name: str) -> bool:
    return bool(_VOCABULARY.fullmatch(name)) or name in _TOKENIZER_SETTINGS or _is_template(name)


def _is_template(name: str) -> bool:
    return name in _TEMPLATES or name.startswith(f"{_TEMPLATE_FOLDER}/")


@dataclass
class Folder:
    place: Place
    label: str
    beside_checkpoint: bool
    names: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.subfolders, self.names = self.place.listing()
        if _TEMPLATE_FOLDER in self.subfolders:
            inside = (self.place / _TEMPLATE_FOLDER).listing()[1]
            self.names += [f"{_TEMPLATE_FOLDER}/{name}" for name in inside if name.endswith(".jinja")]
        self.names = sorted(name for name in self.names if not name.rpartition("/")[2].startswith("."))

    def read(self, name: str) -> bytes:
        """The file as transformers can read it, which rules out JSON with a byte order mark."""
        file = (self.place / name).open()
        file.refuse_lfs_pointer()
        data = file.read(0, file.size)
        if name.endswith(".json") and data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            return data.decode("utf-16", "replace").encode()
        return data.removeprefix(codecs.BOM_UTF8) if name.endswith(".json") else data

    def read_json(self, name: str) -> dict[str, Any]:
        return (self.place / name).open().read_json()


def search_path(candidate: Candidate, base: BaseModel | None) -> list[Folder]:
    """The folders that may hold side files, nearest to the weights first."""
    places = []
    for place in candidate.folders:
        places.append(place)
        # Up to SRC; or one level above an SRC that is itself a trainer's inner folder.
        is_inner = candidate.sharded and _INNER_FOLDER.fullmatch(place.name) is not None
        for _ in range(len(candidate.subpath) or int(is_inner)):
            place = place.parent
            places.append(place)
    folders = []
    for place in {place.identity(): place for place in places}.values():
        folders.append(folder := Folder(place, str(place), True))
        folders += [Folder(place / name, str(place / name), True) for name in _SUBFOLDERS if name in folder.subfolders]
    return [*folders, Folder(base.folder, base.name, False)] if base else folders


def find_config(folders: list[Folder], notes: Notes) -> Config | None:
    for folder in folders:
        if CONFIG in folder.names:
            fields = folder.read_json(CONFIG)
            if not folder.beside_checkpoint or {"model_type", "architectures"} & fields.keys():
                return Config(fields, fields, folder.label, folder.beside_checkpoint)
            notes.tell(f"Ignored {folder.place / CONFIG}: it has no model_type, so it is no Hugging Face config.")
    return None


def home_of(config: Config, folders: list[Folder]) -> Folder:
    return next(folder for folder in folders if folder.label == config.origin)


@dataclass
class SideFile:
    data: bytes
    origin: str


def collect(folders: list[Folder], config: Config | None, notes: Notes) -> dict[str, SideFile]:
    homes = _tokenizer_homes(folders, notes)
    for name in _SINGLES:
        if home := next((folder for folder in folders if name in folder.names), None):
            homes[name] = home
    if config:
        homes[CONFIG] = home_of(config, folders)
    files = {name: SideFile(folder.read(name), folder.label) for name, folder in homes.items()}
    settings = [jsonfile.parse_object(files[n].data, homes[n].place / n) for n in files if n.endswith("config.json")]
    files |= _remote_code(settings, folders, notes)
    if not config:
        notes.warn(
            "No config.json was found, so from_pretrained cannot open the result. Name the base model with --model."
        )
    elif config.changes:
        files[CONFIG].data = jsonfile.render(config.fields)
    if not any(_is_tokenizer_file(name) or "processor" in name for name in files):
        notes.warn("No tokenizer was found. Give --model a folder or Hub id that has one.")
    return dict(sorted(files.items()))


def _tokenizer_homes(folders: list[Folder], notes: Notes) -> dict[str, Folder]:
    """A tokenizer's files only work together, so all come from the nearest folder that has a vocabulary."""
    partial = [folder for folder in folders if any(name in _TOKENIZER_SETTINGS for name in folder.names)]
    complete = [folder for folder in folders if any(map(_VOCABULARY.fullmatch, folder.names))]
    home = next(iter(complete or partial), None)
    homes = {name: home for name in home.names if _is_tokenizer_file(name)} if home else {}
    nearer = folders[: folders.index(home)] if home else folders
    if home and (skipped := [folder for folder in partial if folder in nearer]):
        notes.warn(
            f"{skipped[0].label} has tokenizer settings but no vocabulary, so the tokenizer is from {home.label}. "
            "Tokens added in training are not in it."
        )
    # A template saved nearer to the weights is the one that the model was trained with.
    for folder in nearer:
        if templates := [name for name in folder.names if _is_template(name)]:
            return {name: f for name, f in homes.items() if not _is_template(name)} | dict.fromkeys(templates, folder)
    return homes


def _remote_code(settings: list[dict[str, Any]], folders: list[Folder], notes: Notes) -> dict[str, SideFile]:
    """The modules that `auto_map` names, and those that they import. They are copied, never run."""
    pending = []
    for fields in settings:
        mapping = fields.get("auto_map") or ()
        entries = list(mapping.values()) if isinstance(mapping, dict) else [mapping]
        for entry in entries:
            references = entry if isinstance(entry, list) else [entry]
            pending += [ref.partition(".")[0] for ref in references if isinstance(ref, str) and "--" not in ref]
    named = set(pending)
    files: dict[str, SideFile] = {}
    while pending:
        name = f"{(module := pending.pop())}.py"
        home = next((folder for folder in folders if name in folder.names), None)
        if home and name not in files:
            files[name] = SideFile(home.read(name), home.label)
            for dotted, listed in _RELATIVE_IMPORT.findall(files[name].data):
                pending += (dotted or listed).decode().replace(",", " ").split()
        elif not home and module in named:
            notes.warn(f"auto_map needs {name}, which was not found. Give --model a folder or Hub id that has it.")
    return files
