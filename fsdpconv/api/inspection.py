"""The result of inspect."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class TensorInfo:
    name: str
    dtype: str
    shape: tuple[int, ...]
    bytes: int
    pieces: int
    readable: bool


@dataclass(frozen=True)
class SubtreeInfo:
    key: str
    tensors: int
    bytes: int
    values: int


@dataclass(frozen=True)
class UnitInfo:
    """An FSDP1 unit: one flat parameter."""

    path: str
    dtype: str
    elements: int
    shards: int


@dataclass(frozen=True)
class OptimizerInfo:
    movable: bool
    """Whether to-dcp can bring it along, going by the metadata."""
    detail: str
    """Its groups, or why it cannot."""


@dataclass(frozen=True)
class StepInfo:
    step: int
    source: str
    state: str
    """`whole`, `unfinished` or `damaged`."""
    format: str = ""
    ranks: int | None = None
    parameters: int = 0
    bytes: int = 0
    problem: str | None = None


@dataclass
class Inspection:
    source: str
    format: str
    files: int
    ranks: int | None
    subtrees: list[SubtreeInfo]
    key: str | None = None
    """Where the weights are; None if that is not clear."""
    parameters: int = 0
    bytes: int = 0
    dtypes: dict[str, int] = field(default_factory=dict)
    """Parameters of each dtype."""
    tensors: list[TensorInfo] = field(default_factory=list)
    units: list[UnitInfo] = field(default_factory=list)
    ok: bool = True
    problems: list[str] = field(default_factory=list)
    needs: list[str] = field(default_factory=list)
    """What a conversion would ask for, of a checkpoint that may well be sound."""
    not_checked: list[str] = field(default_factory=list)
    command: str | None = None
    verdict: str = ""
    """What a conversion would end with: which class opens the result, and how that was checked."""
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    trainer: str | None = None
    """Who saved it, where that is recognised."""
    damaged: bool = False
    """Whether any of the problems is damage, and not only something that cannot be converted as asked."""
    steps: list[StepInfo] = field(default_factory=list)
    """For `step="all"`, where the other fields are those of the latest whole step."""
    loads: bool | None = None
    """What a conversion's would be."""
    codes: list[str] = field(default_factory=list)
    """Of the `problems` and the `needs`."""
    quantization: str | None = None
    """The method that the weights are quantized by, as their config names it."""
    optimizer: OptimizerInfo | None = None
    """None if no optimizer's state was saved with the weights, or if those do not convert."""
