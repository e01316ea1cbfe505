"""Bounds on what a file may claim. docs/safety.md lists them."""

from fsdpconv.codes import Code
from fsdpconv.errors import UnsupportedError

METADATA_BYTES = 8 << 30
JSON_BYTES = 100_000_000  # The safetensors library's own limit on a header.
DIRECTORY_BYTES = 128 << 20
NESTING = 64
RANKS = 1 << 20
TENSORS = 5_000_000
DIMENSIONS = 32
CUT_DIMENSIONS = 8
COMPRESSION = 1 << 16  # Twice what zstd achieves on zeros.
PICKLE_COMPRESSION = 24
CLASSES = 10_000
ARGUMENTS = 256
SETS = 500_000  # And one more for every 64 bytes.
KEY_ITEMS = 4_000_000
NAME_LENGTH = 4096
STACKED = 1 << 14
EXPERT_TENSORS = 1_000_000  # Kimi K2 has 140,000 with their scales.
EXPANDED_BYTES = 256 << 20


def enforce(value: int, limit: int, what: str, where: object) -> None:
    if value > limit:
        raise UnsupportedError(
            f"{where} is past the limit on {what}: {value:,}, where {limit:,} is allowed. "
            "No trainer writes that, so it is probably corrupt.",
            Code.LIMIT,
        )
