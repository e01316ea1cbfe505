"""One thing that `check` has to say."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    severity: Literal["damage", "note"]
    kind: str
    """A stable word for scripts, such as `crc` or `non-finite`."""
    tensor: str | None
    message: str
    """What was found, the likely cause, and what to do."""
