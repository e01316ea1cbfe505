"""What a job tells the user besides its result."""

import logging
from dataclasses import dataclass, field

LOG = logging.getLogger("fsdpconv")


@dataclass
class Notes:
    """Decisions and warnings. Warnings are also logged at once, so that no caller misses them."""

    decisions: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    quiet: bool = False

    def tell(self, message: str) -> None:
        if message not in self.decisions:
            self.decisions.append(message)

    def retract(self, message: str) -> None:
        """For a note that has become a warning."""
        if message in self.decisions:
            self.decisions.remove(message)

    def warn(self, message: str) -> None:
        if message not in self.warnings:
            self.warnings.append(message)
            if not self.quiet:
                LOG.warning("%s", message)

    def take_over(self, other: "Notes") -> None:
        for message in other.decisions:
            self.tell(message)
        for message in other.warnings:
            self.warn(message)
