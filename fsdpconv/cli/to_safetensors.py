from typing import Any

from fsdpconv.api.convert import convert
from fsdpconv.cli.options import DRY_RUN, FSYNC, JSON, READING, SOURCE, THREADS, Command, Parameter
from fsdpconv.cli.progress import progress_bar
from fsdpconv.cli.summary import report


def run(*, json: bool = False, **arguments: Any) -> int:
    """Write a Hugging Face safetensors folder.

    \b
    Examples:
      fsdpconv to-safetensors checkpoint-500 out --model Qwen/Qwen3-8B
      fsdpconv to-safetensors node0/step-9 node1/step-9 out --dtype bf16
    """
    with progress_bar("Writing") as progress:
        result = convert(progress=progress, **arguments)
    report(result, json)
    return 0


COMMAND = Command(
    run,
    (
        SOURCE,
        Parameter("out", str, "The folder to write.", "OUT", True),
        *READING,
        Parameter("max_shard_size", str, "Such as 500MiB. Default: 5GB.", "SIZE"),
        DRY_RUN,
        Parameter("overwrite", bool, "Replace the model that OUT holds."),
        Parameter("verify", bool, "Read the result back before the commit."),
        FSYNC,
        THREADS,
        Parameter("resume", bool, "Keep the finished shards of a killed run."),
        Parameter("part", str, "Be worker I of N, counted from 0.", "I/N"),
        Parameter("distributed", bool, "Take I/N from torchrun, srun or mpirun."),
        JSON,
    ),
)
