"""Options that several commands share."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer

Source = Annotated[
    list[str],
    typer.Argument(
        metavar="SRC...", help="What the trainer left: a folder, a file or a URL. Several are parts of one."
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Threads = Annotated[int | None, typer.Option("--threads", metavar="N", help="Default: 2 to 8, by cores; 16 for a URL.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Print the plan and write nothing.")]
Fsync = Annotated[bool, typer.Option("--fsync", help="Flush to disk, so that the result survives power loss.")]

_READING: tuple[tuple[str, Any, str, str], ...] = (
    ("model", str | None, "DIR|HUB_ID", "Base model: config, tokenizer and parameter order."),
    ("layout", str | None, "X", "For flat parameters: model.py:build, a state dict, or JSON."),
    ("key", str | None, "PATH", "Dotted sub-tree, such as ema. Default: the model's weights."),
    ("include", list[str] | None, "GLOB", "Keep only these tensors. Repeatable."),
    ("exclude", list[str] | None, "GLOB", "Leave these tensors out. Repeatable."),
    ("rename", list[str] | None, "OLD=NEW", "OLD is a regular expression. Repeatable."),
    ("names", str | None, "hub|stored", "Default: hub, the names of published checkpoints."),
    ("lora", str | None, "MODE", "auto (default), merge, adapter or keep."),
    ("lora_config", str | None, "FILE", "The training run's adapter_config.json."),
    ("lora_alpha", float | None, "N", "The training run's lora_alpha."),
    ("dtype", str | None, "TYPE", "bf16, fp16 or fp32. Default: as stored."),
    ("keep_fp32", list[str] | None, "GLOB", "Do not cast these tensors. Repeatable."),
    ("fill_missing", bool, "", "Take absent tensors from --model."),
    ("trust_remote_code", bool, "", "Run the model code that a config's auto_map names."),
)


def reads_checkpoint(command: Callable[..., None]) -> Callable[..., None]:
    """Show typer the reading options in place of the command's `**reading`."""
    own = [p for p in inspect.signature(command).parameters.values() if p.kind is not p.VAR_KEYWORD]
    for name, kind, metavar, text in _READING:
        option = typer.Option(f"--{name.replace('_', '-')}", metavar=metavar or None, help=text)
        default = False if kind is bool else None
        own.append(
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, option])
        )

    @functools.wraps(command)
    def wrapper(**arguments: Any) -> None:
        command(**arguments)

    vars(wrapper)["__signature__"] = inspect.Signature(own)
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in own}
    return wrapper
