from typing import Annotated, Any

import typer

from fsdpconv.api.convert import convert
from fsdpconv.cli.options import DryRun, Fsync, Json, Source, Threads, reads_checkpoint
from fsdpconv.cli.progress import progress_bar
from fsdpconv.cli.summary import report


@reads_checkpoint
def to_safetensors(
    src: Source,
    out: Annotated[str, typer.Argument(metavar="OUT", help="The folder to write.")],
    max_shard_size: Annotated[str, typer.Option(metavar="SIZE", help="Such as 5GB or 500MiB.")] = "5GB",
    dry_run: DryRun = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the model that OUT holds.")] = False,
    verify: Annotated[bool, typer.Option("--verify", help="Check stored CRCs, and read the result back.")] = False,
    fsync: Fsync = False,
    threads: Threads = None,
    resume: Annotated[bool, typer.Option("--resume", help="Keep the finished shards of a killed run.")] = False,
    part: Annotated[str | None, typer.Option(metavar="I/N", help="Be worker I of N, counted from 0.")] = None,
    distributed: Annotated[bool, typer.Option("--distributed", help="Take I/N from torchrun, srun or mpirun.")] = False,
    as_json: Json = False,
    **reading: Any,
) -> None:
    """Write a Hugging Face folder: shards, index, config and tokenizer.

    \b
    Examples:
      fsdpconv to-safetensors checkpoint-500 out --model Qwen/Qwen3-8B
      fsdpconv to-safetensors node0/step-9 node1/step-9 out --dtype bf16
    """
    with progress_bar("Writing") as progress:
        result = convert(
            src,
            out,
            max_shard_size=max_shard_size,
            dry_run=dry_run,
            overwrite=overwrite,
            verify=verify,
            fsync=fsync,
            threads=threads,
            resume=resume,
            part=part,
            distributed=distributed,
            progress=progress,
            **reading,
        )
    report(result, as_json)
