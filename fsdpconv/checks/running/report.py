"""What check --run has seen."""

from dataclasses import dataclass


@dataclass(frozen=True)
class RunReport:
    tokens: int
    loss: float
    """The mean cross-entropy of each next token, in nats."""
    chance: float
    """The loss of guessing evenly."""
    base_loss: float | None
    """That of the weights of --model, if it has any."""
    parting_layer: str | None
    """The first layer after which the two models' hidden states are far apart."""
    prompt: str | None = None
    continuation: str | None = None
