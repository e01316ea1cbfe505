"""The folders that may hold a config and other small files, and the config itself."""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from fsdpconv.errors import DamagedError, parsing
from fsdpconv.model.base_model import BaseModel
from fsdpconv.model.config import Config
from fsdpconv.readers.checkpoint import Checkpoint, nested
from fsdpconv.readers.finding.step_names import parse_step
from fsdpconv.readers.format import Candidate
from fsdpconv.regexes import regex
from fsdpconv.storage.base import Place

CONFIG, TOKENIZER_SETTINGS = "config.json", "tokenizer_config.json"
_DEEPEST = 4
_HASH = regex(r"[0-9a-f]{30}")
_DTYPE_MAP = "fqn_to_dtype_mapping.json"
_SUBFOLDERS = ("huggingface", "hf_metadata", ".hf_metadata", "tokenizer")
# sentence-transformers before 2.0 did not keep its transformer at the top.
OLD_TRANSFORMER_FOLDER = "0_Transformer"
INNER_FOLDER = regex(
    r"pytorch_model(_fsdp)?_\d+|model(_and_optim)?|sharded|dcp|weights|dist_ckpt|(rank|node)[-_]?\d+"
    r"|global_step\d+(_universal)?"
)


class Folder:
    def __init__(self, place: Place, label: str, beside_checkpoint: bool, base: BaseModel | None = None) -> None:
        self.place, self.label, self.beside_checkpoint, self._base = place, label, beside_checkpoint, base
        subfolders, names = place.listing_if_allowed() if beside_checkpoint else place.listing()
        self.subfolders = sorted(name for name in subfolders if not name.startswith("._"))
        self.names = sorted(name for name in names if not name.startswith("."))

    @property
    def whole(self) -> Place:
        """The folder with its large files too, which for a Hub model are not downloaded."""
        return self._base.files if self._base else self.place

    def files_under(self, subfolder: str) -> list[str]:
        """At any depth, and named from this folder."""
        subfolders, names = (self.place / subfolder).listing()
        found = [f"{subfolder}/{name}" for name in names if not name.startswith(".")]
        for inner in subfolders:
            if inner != "__pycache__" and not inner.startswith(".") and subfolder.count("/") < _DEEPEST:
                found += self.files_under(f"{subfolder}/{inner}")
        return sorted(found)

    def has(self, name: str) -> bool:
        top, _, rest = name.partition("/")
        return top in self.subfolders and (self.place / name).is_file() if rest else name in self.names

    def read(self, name: str) -> bytes:
        """JSON, templates and a model card come as plain UTF-8, which is all that transformers and the Hub read."""
        file = (self.place / name).open()
        file.refuse_lfs_pointer()
        data = file.read(0, file.size)
        if name.endswith((".json", ".jinja", ".md")):
            with suppress(UnicodeError):  # That is reported when it is parsed.
                return data.decode(json.detect_encoding(data)).encode()
        return data

    def foreign_target(self, name: str) -> str | None:
        """Where a link leads, if that is out of this folder and to a file that may be something else altogether.

        A link to a file of the same name is a way of sharing it, and caches name their files by a hash.
        """
        if self.place.remote:
            return None
        target = Path((self.place / name).identity())
        is_cached = _HASH.search(target.name) and target.suffix in ("", Path(name).suffix)
        is_the_same = target.name == os.path.basename(name) or is_cached or target.suffix == ".jinja"
        return None if is_the_same or target.is_relative_to(self.place.identity()) else str(target)

    def read_json(self, name: str) -> dict[str, Any]:
        return (self.place / name).open().read_json()

    def fields(self, name: str) -> dict[str, Any]:
        """Empty for a JSON file that is absent, or does not parse. That is reported if it goes into the result."""
        with suppress(DamagedError):
            return self.read_json(name) if name in self.names else {}
        return {}


def search_path(candidate: Candidate, run_folders: Iterable[Place], base: BaseModel | None) -> list[Folder]:
    """The folders that may hold the config and the tokenizer, nearest to the weights first."""
    places, runs = [], list(run_folders)
    for place in candidate.folders:
        places.append(place)
        # Up to SRC; or one level above an SRC that is itself a trainer's inner folder.
        is_inner = candidate.sharded and INNER_FOLDER.fullmatch(place.name) is not None
        for _ in range(len(candidate.subpath) or int(is_inner)):
            place = place.parent
            places.append(place)
        if parse_step(place.name):  # A trainer may save its config and tokenizer once, above all of its steps.
            runs.append(place.parent)
    folders = []
    for place in {place.identity(): place for place in (*places, *runs)}.values():
        folders.append(folder := Folder(place, str(place), True))
        folders += [Folder(place / name, str(place / name), True) for name in _SUBFOLDERS if name in folder.subfolders]
        if (
            place.name == "weights"
            and candidate.sharded
            and place.parent not in places
            and (place.parent / "tokenizer").is_dir()
        ):
            folders.append(
                Folder(place.parent / "tokenizer", str(place.parent / "tokenizer"), True)
            )  # As NeMo RL saves.
    if base:
        folders.append(folder := Folder(base.folder, base.name, False, base))
        if OLD_TRANSFORMER_FOLDER in folder.subfolders:
            inner = base.inside(OLD_TRANSFORMER_FOLDER)
            folders.insert(-1, Folder(inner.folder, inner.name, False, inner))
    return folders


def configs_in(folders: list[Folder]) -> Iterator[Config]:
    for folder in folders:
        if CONFIG in folder.names:
            fields = folder.read_json(CONFIG)
            yield Config(fields, fields, folder.label, folder.beside_checkpoint)


def find_config(folders: list[Folder]) -> Config | None:
    return next(configs_in(folders), None)


def home_of(config: Config, folders: list[Folder]) -> Folder | None:
    return next((folder for folder in folders if folder.label == config.origin), None)


def fp32_by_trainer(folders: list[Folder]) -> set[str]:
    """The tensors that NeMo Automodel's dtype map has in fp32, if it has others in less."""
    for folder in folders:
        if folder.beside_checkpoint and _DTYPE_MAP in folder.names:
            dtypes = folder.read_json(_DTYPE_MAP)
            if any(dtype in ("BF16", "F16") for dtype in dtypes.values()):
                return {name for name, dtype in dtypes.items() if dtype == "F32"}
    return set()


_COMPOSER = ("state", "integrations", "huggingface", "model", "config", "content")


def embedded_config(checkpoint: Checkpoint, where: str) -> Config | None:
    """DCP stores each field as an item of its own, and torch.save the whole of `integrations` as one."""
    paths = [path for path in checkpoint.values if len(path) > 1 and path[: len(_COMPOSER)] == _COMPOSER[: len(path)]]
    node: Any = nested({path: checkpoint.values[path].load() for path in paths})
    for step in _COMPOSER:
        node = node.get(step) if isinstance(node, dict) else None
    if not isinstance(node, dict):
        return None
    with parsing(f"The config in {where}"):
        fields = json.loads(json.dumps(node, default=_as_text))
    return Config(fields, fields, where, beside_checkpoint=True, is_embedded=True)


def _as_text(value: object) -> str:
    """A dtype is the one object that a config holds."""
    return str(getattr(value, "kind", value))
