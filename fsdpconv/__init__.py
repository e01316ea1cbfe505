"""Convert PyTorch FSDP checkpoints to Hugging Face safetensors, offline and in constant memory.

The names in `__all__` are the public interface. Submodules are private.
"""

from fsdpconv.api.check import CheckReport, check
from fsdpconv.api.convert import Conversion, convert
from fsdpconv.api.diff import Comparison, diff
from fsdpconv.api.inspect import Inspection, inspect
from fsdpconv.api.load import OpenCheckpoint, TensorHandle, load_state_dict, open_checkpoint
from fsdpconv.api.options import ReadOptions
from fsdpconv.api.push import Pushed, push
from fsdpconv.api.to_torch import to_torch
from fsdpconv.errors import AmbiguousError, DamagedError, Error, OutputError, SourceError, UnsupportedError, UsageError
from fsdpconv.version import VERSION as __version__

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
    "check",
    "convert",
    "diff",
    "inspect",
    "load_state_dict",
    "open_checkpoint",
    "push",
    "to_torch",
]
