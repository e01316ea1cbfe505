"""Convert PyTorch FSDP checkpoints to Hugging Face safetensors, offline and in constant memory.

The names in `__all__` are the public interface. Submodules are private.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from fsdpconv.errors import AmbiguousError, DamagedError, Error, OutputError, SourceError, UnsupportedError, UsageError
from fsdpconv.version import VERSION as __version__

if TYPE_CHECKING:
    from fsdpconv.api.average import average
    from fsdpconv.api.check import CheckReport, check
    from fsdpconv.api.conversion import Conversion
    from fsdpconv.api.convert import convert
    from fsdpconv.api.diff import Comparison, diff
    from fsdpconv.api.inspect import inspect
    from fsdpconv.api.inspection import Inspection
    from fsdpconv.api.load import OpenCheckpoint, TensorHandle, load_state_dict, open_checkpoint
    from fsdpconv.api.push import Pushed, push
    from fsdpconv.api.to_dcp import to_dcp
    from fsdpconv.api.to_torch import to_torch
    from fsdpconv.options import ReadOptions
else:
    # On first use, so that a command starts without loading the others.
    _HOMES = {
        "api.check": ("CheckReport", "check"),
        "api.conversion": ("Conversion",),
        "api.convert": ("convert",),
        "api.diff": ("Comparison", "diff"),
        "api.inspect": ("inspect",),
        "api.inspection": ("Inspection",),
        "api.average": ("average",),
        "api.load": ("OpenCheckpoint", "TensorHandle", "load_state_dict", "open_checkpoint"),
        "options": ("ReadOptions",),
        "api.push": ("Pushed", "push"),
        "api.to_dcp": ("to_dcp",),
        "api.to_torch": ("to_torch",),
    }

    def __getattr__(name: str) -> object:
        for module, names in _HOMES.items():
            if name in names:
                return getattr(import_module(f"fsdpconv.{module}"), name)
        raise AttributeError(f"module 'fsdpconv' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__


__all__ = [
    "AmbiguousError",
    "CheckReport",
    "Comparison",
    "Conversion",
    "DamagedError",
    "Error",
    "Inspection",
    "OpenCheckpoint",
    "OutputError",
    "Pushed",
    "ReadOptions",
    "SourceError",
    "TensorHandle",
    "UnsupportedError",
    "UsageError",
    "__version__",
    "average",
    "check",
    "convert",
    "diff",
    "inspect",
    "load_state_dict",
    "open_checkpoint",
    "push",
    "to_dcp",
    "to_torch",
]
