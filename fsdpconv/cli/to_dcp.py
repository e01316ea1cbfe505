from typing import Any

from fsdpconv.api.to_dcp import to_dcp
from fsdpconv.cli.options import OUT, READING, SOURCE, WRITING, Command, Parameter, with_fsync
from fsdpconv.cli.progress import progress_bar
from fsdpconv.cli.summary import report


def run(*, json: bool = False, no_optimizer: bool = False, **arguments: Any) -> int:
    """Write a folder that training goes on from, on any number of ranks.

    \b
    Examples:
      fsdpconv to-dcp global_step_100/actor out
      fsdpconv to-dcp checkpoint-500 out --for accelerate
      fsdpconv to-dcp Qwen/Qwen3-8B out --for megatron
    """
    target = arguments.pop("for", "torch")
    with progress_bar("Writing") as progress:
        result = to_dcp(for_=target, optimizer=not no_optimizer, progress=progress, **with_fsync(arguments))
    report(result, json)
    return 0


COMMAND = Command(
    run,
    (
        SOURCE,
        OUT,
        Parameter("for", str, "torch (default), accelerate, torchtitan or megatron.", "TRAINER"),
        Parameter("no_optimizer", bool, "Leave out the optimizer's state."),
        *(parameter for parameter in READING if parameter.name != "quantize"),
        *WRITING,
    ),
)
