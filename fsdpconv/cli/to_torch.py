from typing import Annotated, Any

import typer

from fsdpconv.api.to_torch import to_torch as write
from fsdpconv.cli.options import DryRun, Fsync, Json, Source, reads_checkpoint
from fsdpconv.cli.progress import progress_bar
from fsdpconv.cli.summary import report


@reads_checkpoint
def to_torch(
    src: Source,
    out: Annotated[str, typer.Argument(metavar="OUT.pt", help="The file to write.")],
    dry_run: DryRun = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace OUT.pt.")] = False,
    fsync: Fsync = False,
    as_json: Json = False,
    **reading: Any,
) -> None:
    """Write one file for torch.load(weights_only=True).

    \b
    Examples:
      fsdpconv to-torch checkpoint-500 model.pt
      fsdpconv to-torch checkpoint-500 optimizer.pt --key optimizer
    """
    with progress_bar("Writing") as progress:
        result = write(src, out, dry_run=dry_run, overwrite=overwrite, fsync=fsync, progress=progress, **reading)
    report(result, as_json)
