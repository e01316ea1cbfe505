from typing import Any

from fsdpconv.api.average import average
from fsdpconv.cli.options import OUT, READING, WRITING, Command, Parameter, with_fsync
from fsdpconv.cli.progress import progress_bar
from fsdpconv.cli.summary import report


def run(*, json: bool = False, **arguments: Any) -> int:
    """Write the mean of several checkpoints as a Hugging Face folder.

    \b
    Examples:
      fsdpconv average my-run out --last 3 --model Qwen/Qwen3-8B
      fsdpconv average step-800 step-900 step-1000 out --weights 1,1,2
    """
    with progress_bar("Averaging") as progress:
        result = average(progress=progress, **with_fsync(arguments))
    report(result, json)
    return 0


COMMAND = Command(
    run,
    (
        Parameter("src", list, "Whole checkpoints of any formats, oldest first; or a run's folder.", "SRC", True),
        OUT,
        Parameter("last", int, "Take the last N whole steps of the run.", "N"),
        Parameter("weights", str, "One weight for each checkpoint. Default: all alike.", "W,W,..."),
        Parameter("ema", float, "An exponential moving average with this decay.", "DECAY"),
        *READING,
        *WRITING,
    ),
)
