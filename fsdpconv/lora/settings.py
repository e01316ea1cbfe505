"""What the weights do not say about an adapter: above all, its scale."""

import math
import re
from dataclasses import dataclass
from typing import Any

from fsdpconv import jsonfile
from fsdpconv.codes import Code
from fsdpconv.containers.safetensors_file import open_safetensors
from fsdpconv.errors import AmbiguousError, DamagedError
from fsdpconv.lora.methods import not_lora
from fsdpconv.model.folders import Folder
from fsdpconv.storage.base import Place

DIFFUSERS_FILE = "pytorch_lora_weights.safetensors"
DIFFUSERS_METADATA = "lora_adapter_metadata"
_FILES = ("adapter_config.json", "lora_train_meta.json", DIFFUSERS_FILE)
_OF_VERL = "lora_adapter/adapter_config.json"  # SkyRL has it there too.
_LISTS_OF_NAMES = ("modules_to_save", "target_parameters")
_INITS_THAT_SPARE_THE_BASE = ("true", "false", "none", "gaussian", "eva", "orthogonal", "mica", "nora")


@dataclass(frozen=True)
class Settings:
    fields: dict[str, Any]
    """In the terms of adapter_config.json."""
    origin: str
    wrapper: str = ""
    """The prefix that the tensors' names have, and PEFT did not see."""

    @property
    def is_complete(self) -> bool:
        """Whether this is PEFT's own config, in which an absent option was not used."""
        return "peft_type" in self.fields

    @property
    def altering_init(self) -> str | None:
        """The initialisation, if it is one that changes the base weights, as PiSSA does."""
        init = str(self.fields.get("init_lora_weights"))
        return None if init.lower() in _INITS_THAT_SPARE_THE_BASE else init

    @property
    def peft_release(self) -> tuple[int, int]:
        """PEFT has recorded its version since 0.18."""
        match = re.match(r"(\d{1,4})\.(\d{1,4})", str(self.fields.get("peft_version")))
        return (int(match[1]), int(match[2])) if match else (0, 0)

    def own(self, name: str) -> str:
        """As PEFT saw it."""
        return name.removeprefix(f"{self.wrapper}.")

    def is_inside(self, name: str) -> bool:
        """Whether it is of the model that PEFT saw, and not of something beside that."""
        return not self.wrapper or name.startswith(f"{self.wrapper}.")

    def trains_bias(self, *, is_adapted: bool) -> bool:
        """Whether a module's bias was trained."""
        return self.fields.get("bias") == "all" or (self.fields.get("bias") == "lora_only" and is_adapted)

    def lists(self, field: str, name: str) -> bool:
        """PEFT matches the end of a name."""
        return any(f".{name}".endswith(f".{entry}") for entry in self.fields.get(field) or ())

    def _patterned(self, field: str, default: str, name: str) -> Any:
        """PEFT takes the first pattern that matches the end of the name."""
        name = self.own(name)
        try:
            for pattern, value in (self.fields.get(field) or {}).items():
                if re.match(rf"(.*\.)?({pattern})$", name):
                    return value
        except (AttributeError, re.error) as error:
            raise DamagedError(f"{field} in {self.origin} is not a table of regular expressions: {error}.") from error
        return self.fields.get(default)

    def alpha(self, name: str) -> float:
        alpha = self._patterned("alpha_pattern", "lora_alpha", name)
        if alpha is None:
            raise AmbiguousError(
                "This checkpoint holds LoRA weights, but their alpha is not stored in them, and a wrong one gives a "
                "wrong model. Pass the training run's value with --lora-alpha, or its adapter_config.json with "
                "--lora-config. --lora keep writes the tensors as they are.",
                Code.NO_ALPHA,
            )
        is_flag = type(self.fields.get("use_rslora") or False) is bool
        if type(alpha) not in (int, float) or not math.isfinite(alpha) or not is_flag:
            raise DamagedError(f"In {self.origin}, lora_alpha must be a number and use_rslora true or false.")
        return float(alpha)

    def scale(self, name: str, rank: int) -> float:
        """For the module, or the parameter, of that name."""
        alpha, stated = self.alpha(name), self._patterned("rank_pattern", "r", name)
        if stated not in (None, rank):
            raise DamagedError(
                f"{self.origin} gives {name} the rank {stated!r}, but its weights have rank {rank}. "
                "It is another adapter's config: pass the right one with --lora-config."
            )
        return alpha / (math.sqrt(rank) if self.fields.get("use_rslora") else rank)

    def token_indices(self, module: str) -> list[int] | None:
        """The trained rows of a module, unless the config names other modules only."""
        given = self.fields.get("trainable_token_indices")
        if not given:
            raise AmbiguousError(
                f"Some rows of {module} were trained, but the weights do not say which. Pass the run's "
                "adapter_config.json, with its trainable_token_indices, as --lora-config."
            )
        if isinstance(given, dict):
            given = next((rows for key, rows in given.items() if f".{module}".endswith(f".{key}")), None)
        if given is not None and not (isinstance(given, list) and all(type(row) is int for row in given)):
            raise DamagedError(f"trainable_token_indices in {self.origin} must be lists of whole numbers.")
        return given


def find_settings(folders: list[Folder], file: Place | None, alpha: float | None, stored: Settings | None) -> Settings:
    """`stored` is what a trainer with a LoRA of its own has among its settings."""
    beside = (
        f.place / name
        for name in (_FILES[0], _OF_VERL, *_FILES[1:])
        for f in folders
        if f.beside_checkpoint and f.has(name)
    )
    file = file / _FILES[0] if file and file.is_dir() else file or next(beside, None)
    fields = _read(file) if file else {}
    origin = str(file) if fields else ""
    if stored and stored.fields and not fields:
        fields, origin = dict(stored.fields), stored.origin
    if fields.get("peft_type", "LORA") != "LORA":
        raise not_lora(f"{origin} has the peft_type {fields['peft_type']}, which is")
    for field in _LISTS_OF_NAMES:
        names = fields.get(field) or []
        if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            raise DamagedError(f"{field} in {origin} must be a list of names.")
    if alpha is not None:
        fields["lora_alpha"] = int(alpha) if float(alpha).is_integer() else alpha
        origin = f"--lora-alpha and {origin}" if origin else "--lora-alpha"
    return Settings(fields, origin)


def _read(file: Place) -> dict[str, Any]:
    if not file.name.endswith(".safetensors"):
        return file.open().read_json()
    # diffusers keeps the config in the header, with the component's name before each field.
    text = open_safetensors(file.open()).metadata.get(DIFFUSERS_METADATA, "{}")
    packed = jsonfile.parse_object(str(text).encode(errors="replace"), file)
    components = {key.partition(".")[0] for key in packed}
    return {key.partition(".")[2]: value for key, value in packed.items()} if len(components) == 1 else {}
