from typing import Any

from fsdpconv.api.to_torch import to_torch
from fsdpconv.cli.options import DRY_RUN, FSYNC, JSON, READING, SOURCE, Command, Parameter, with_fsync
from fsdpconv.cli.progress import progress_bar
from fsdpconv.cli.summary import report


def run(*, json: bool = False, **arguments: Any) -> int:
    """Write one file for torch.load(weights_only=True).

    \b
    Examples:
      fsdpconv to-torch checkpoint-500 model.pt
      fsdpconv to-torch checkpoint-500 optimizer.pt --key optimizer
    """
    with progress_bar("Writing") as progress:
        result = to_torch(progress=progress, **with_fsync(arguments))
    report(result, json)
    return 0


_OUT = Parameter("out", str, "The file to write.", "OUT.pt", True)
COMMAND = Command(run, (SOURCE, _OUT, *READING, DRY_RUN, Parameter("overwrite", bool, "Replace OUT.pt."), *FSYNC, JSON))
