"""What the weights do not say about an adapter: above all, its scale."""

import math
import re
from dataclasses import dataclass
from typing import Any

from fsdpconv.errors import AmbiguousError, DamagedError
from fsdpconv.model.side_files import Folder
from fsdpconv.notes import Notes
from fsdpconv.storage.base import Place
from fsdpconv.text import some
from fsdpconv.transforms.lora.split import PeftTensors, Target

_FILES = ("adapter_config.json", "lora_train_meta.json")


@dataclass
class Settings:
    fields: dict[str, Any]
    """In the terms of adapter_config.json."""
    origin: str

    def _patterned(self, field: str, default: str, module: str) -> Any:
        """PEFT takes the first pattern that matches the end of the module's name."""
        try:
            for pattern, value in (self.fields.get(field) or {}).items():
                if re.match(rf"(.*\.)?({pattern})$", module):
                    return value
        except (AttributeError, re.error) as error:
            raise DamagedError(f"{field} in {self.origin} is not a table of regular expressions: {error}.") from error
        return self.fields.get(default)

    def scale(self, target: Target) -> float:
        alpha = self._patterned("alpha_pattern", "lora_alpha", target.name)
        if alpha is None:
            raise AmbiguousError(
                "This checkpoint holds LoRA weights, but their alpha is not stored in them, and a wrong one gives a "
                "wrong model. Pass the training run's value with --lora-alpha, or its adapter_config.json with "
                "--lora-config. --lora keep writes the tensors as they are."
            )
        if (
            type(alpha) not in (int, float)
            or not math.isfinite(alpha)
            or type(self.fields.get("use_rslora") or False) is not bool
        ):
            raise DamagedError(f"In {self.origin}, lora_alpha must be a number and use_rslora true or false.")
        rank = self._patterned("rank_pattern", "r", target.name)
        if rank not in (None, target.rank):
            raise DamagedError(
                f"{self.origin} gives {target.name} the rank {rank!r}, but its weights have rank {target.rank}. "
                "It is another adapter's config: pass the right one with --lora-config."
            )
        return float(alpha) / (math.sqrt(target.rank) if self.fields.get("use_rslora") else target.rank)

    def tell_scales(self, peft: PeftTensors, notes: Notes) -> None:
        scales = sorted({self.scale(target) for target in peft.targets.values()})
        formula = "alpha / sqrt(r)" if self.fields.get("use_rslora") else "alpha / r"
        assumed = (
            "" if "peft_type" in self.fields else " If it was trained with rsLoRA or alpha patterns, use --lora-config."
        )
        notes.tell(f"LoRA scale {some(f'{scale:g}' for scale in scales)} ({formula}), from {self.origin}.{assumed}")


def find_settings(folders: list[Folder], file: Place | None, alpha: float | None) -> Settings:
    beside = (f.place / name for name in _FILES for f in folders if f.beside_checkpoint and name in f.names)
    file = file / _FILES[0] if file and file.is_dir() else file or next(beside, None)
    settings = Settings(file.open().read_json(), str(file)) if file else Settings({}, "")
    if alpha is not None:
        settings.fields["lora_alpha"] = int(alpha) if float(alpha).is_integer() else alpha
        settings.origin = f"--lora-alpha and {settings.origin}" if file else "--lora-alpha"
    return settings
