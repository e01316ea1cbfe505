"""How a command declares its parameters, and those that several commands share."""

from collections.abc import Callable
from typing import Any, NamedTuple


class Parameter(NamedTuple):
    name: str
    """The keyword that the command receives."""
    kind: type
    """bool for a flag; list for a repeatable option, or an argument of several words."""
    help: str
    metavar: str | None = None
    positional: bool = False

    @property
    def flag(self) -> str:
        return f"--{self.name.replace('_', '-')}"


class Command(NamedTuple):
    """`run` returns the exit status, and gets only the parameters that were given. Its docstring is the help."""

    run: Callable[..., int]
    parameters: tuple[Parameter, ...]


Arguments = dict[str, Any]

SOURCE = Parameter(
    "src", list, "What the trainer left: a folder, a file or a URL. Several are parts of one.", "SRC", True
)
JSON = Parameter("json", bool, "Print the result as JSON.")
THREADS = Parameter("threads", int, "Default: 2 to 8, by cores; 16 for a URL.", "N")
DRY_RUN = Parameter("dry_run", bool, "Print the plan and write nothing.")
FSYNC = Parameter("fsync", bool, "Flush to disk, so that the result survives power loss.")
READING = (
    Parameter("model", str, "Base model: config, tokenizer and parameter order.", "DIR|HUB_ID"),
    Parameter("tokenizer", str, "The trained tokenizer and chat template, ahead of all others.", "DIR|HUB_ID"),
    Parameter("set_config", list, "Change config.json; null removes a field. Repeatable.", "KEY=JSON"),
    Parameter("strict", bool, "Refuse if there is any warning."),
    Parameter("layout", str, "For flat parameters: model.py:build, a state dict, or JSON.", "X"),
    Parameter("key", str, "Dotted sub-tree, such as ema. Default: the model's weights.", "PATH"),
    Parameter("include", list, "Keep only these tensors. Repeatable.", "GLOB"),
    Parameter("exclude", list, "Leave these tensors out. Repeatable.", "GLOB"),
    Parameter("rename", list, "OLD is a regular expression. Repeatable.", "OLD=NEW"),
    Parameter("names", str, "Default: hub, the names of published checkpoints.", "hub|stored"),
    Parameter("trainer", str, "Whose names the checkpoint has, such as gpt-fast. Default: recognised.", "NAME"),
    Parameter("lora", str, "auto (default), merge, adapter or keep.", "MODE"),
    Parameter("lora_config", str, "The training run's adapter_config.json.", "FILE"),
    Parameter("lora_alpha", float, "The training run's lora_alpha.", "N"),
    Parameter("dtype", str, "bf16, fp16 or fp32. Default: as stored.", "TYPE"),
    Parameter("keep_fp32", list, "Do not cast these tensors. Repeatable.", "GLOB"),
    Parameter("fill_missing", bool, "Take absent tensors from --model."),
    Parameter("no_crc", bool, "Copy without checking the stored CRCs."),
    Parameter("trust_remote_code", bool, "Run the model code that a config's auto_map names."),
)
