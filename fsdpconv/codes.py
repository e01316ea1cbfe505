"""The stable code of each problem, and how grave it is. docs/troubleshooting.md explains them."""

from __future__ import annotations

from enum import Enum, StrEnum


class Level(Enum):
    WARNING = 1
    """The result is right, or is what the user chose, but is worth a look."""
    WRONG = 2
    """The result could be written, but would not run as it was trained."""
    FATAL = 3
    """There is no result to be had."""


_WARNING, _WRONG, _FATAL = Level.WARNING, Level.WRONG, Level.FATAL
_DOES_NOT_LOAD = False  # As a code's `loads`.


class Code(StrEnum):
    level: Level
    loads: bool
    """Whether a result with this problem may still open whole."""

    def __new__(cls, value: str, level: Level = _FATAL, loads: bool = True) -> Code:
        code = str.__new__(cls, value)
        code._value_, code.level, code.loads = value, level, loads
        return code

    # The tensors against the model.
    MISSING = "missing", _WRONG, _DOES_NOT_LOAD
    UNEXPECTED = "unexpected", _WRONG, _DOES_NOT_LOAD
    NAMES = "names", _WRONG, _DOES_NOT_LOAD
    SHAPE = "shape", _WRONG, _DOES_NOT_LOAD
    CLASS = "class", _WRONG
    CONFIG = "config", _WRONG, _DOES_NOT_LOAD
    QUANTIZATION = "quantization", _WRONG, _DOES_NOT_LOAD
    SETTINGS = "settings", _WRONG
    ADAPTER_BASE = "adapter-base", _WRONG
    # The files beside the weights.
    VOCABULARY = "vocabulary", _WRONG
    CHAT = "chat", _WRONG
    SIDE_FILE = "side-file", _WRONG, _DOES_NOT_LOAD
    MISSING_CODE = "missing-code", _WRONG, _DOES_NOT_LOAD
    MODULES = "modules", _WRONG
    LINK = "link", _WRONG
    # The values.
    NON_FINITE = "non-finite", _WRONG
    OVERFLOW = "overflow", _WRONG
    ZERO_SHARD = "zero-shard", _WRONG
    SUMMON = "summon-full-params", _WRONG
    REPLICAS = "replicas", _WRONG
    MIXED_SAVES = "mixed-saves", _WRONG
    MASTER_WEIGHTS = "master-weights", _WRONG
    FLAT_ORDER = "flat-order", _WRONG
    ROW_ORDER = "row-order", _WRONG
    LOSS = "loss", _WRONG
    # Uploads.
    UNCONVERTED = "unconverted", _WRONG, _DOES_NOT_LOAD
    OLDER_MODEL = "older-model", _WRONG

    # What the user chose.
    SELECTION = "selection", _WARNING, _DOES_NOT_LOAD
    STORED_NAMES = "stored-names", _WARNING, _DOES_NOT_LOAD
    UNUSED_OPTION = "unused-option", _WARNING
    AVERAGE = "average", _WARNING
    TRUSTED_LAYOUT = "trusted-layout", _WARNING
    # What lies outside the model, or could not be checked.
    OUTSIDE_MODEL = "outside-model", _WARNING
    DAMAGED_STATE = "damaged-state", _WARNING
    NO_CONFIG = "no-config", _WARNING
    NO_TOKENIZER = "no-tokenizer", _WARNING
    UNCHECKED = "unchecked", _WARNING
    # The result is what was trained.
    UNTIED = "untied", _WARNING
    ZERO_UPDATE = "zero-update", _WARNING
    DRIFTED_BUFFER = "drifted-buffer", _WARNING
    ABSENT_RANK = "absent-rank", _WARNING
    NO_POOLER = "no-pooler", _WARNING, _DOES_NOT_LOAD
    FEW_LOADERS = "few-loaders", _WARNING
    # How the job went.
    SKIPPED_STEP = "skipped-step", _WARNING
    RESTARTED = "restarted", _WARNING
    OLDER_FILES = "older-files", _WARNING
    NOT_RUN = "not-run", _WARNING

    # Lost or changed data.
    INCOMPLETE = "incomplete", _FATAL, _DOES_NOT_LOAD
    TRUNCATED = "truncated", _FATAL, _DOES_NOT_LOAD
    CORRUPT = "corrupt", _FATAL, _DOES_NOT_LOAD
    CRC = "crc", _FATAL, _DOES_NOT_LOAD
    FRAGMENTS = "fragments", _FATAL, _DOES_NOT_LOAD
    MIXED_RANKS = "mixed-ranks", _FATAL, _DOES_NOT_LOAD
    SCALES = "scales", _FATAL, _DOES_NOT_LOAD
    DAMAGED = "damaged", _FATAL, _DOES_NOT_LOAD
    # Open questions.
    NO_LAYOUT = "no-layout"
    NO_ALPHA = "no-alpha"
    SEVERAL_MODELS = "several-models"
    AMBIGUOUS = "ambiguous"
    # Everything else that stops a job.
    USAGE = "usage"
    SOURCE = "source"
    SOURCE_CHANGED = "source-changed"
    LIMIT = "limit"
    UNSUPPORTED = "unsupported"
    OCCUPIED = "occupied"
    OUTPUT = "output"
    MEMORY = "memory"
