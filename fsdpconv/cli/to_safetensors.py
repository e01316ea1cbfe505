from typing import Any

from fsdpconv.api.convert import convert
from fsdpconv.cli.options import OUT, READING, SOURCE, WRITING, Command, with_fsync
from fsdpconv.cli.progress import progress_bar
from fsdpconv.cli.summary import report


def run(*, json: bool = False, **arguments: Any) -> int:
    """Write a Hugging Face safetensors folder.

    \b
    Examples:
      fsdpconv to-safetensors checkpoint-500 out --model Qwen/Qwen3-8B
      fsdpconv to-safetensors my-run out --step latest
      fsdpconv to-safetensors node0/step-9 node1/step-9 out --dtype bf16
    """
    with progress_bar("Writing") as progress:
        result = convert(progress=progress, **with_fsync(arguments))
    report(result, json)
    return int(any(step.status == "failed" for step in result.steps))


COMMAND = Command(run, (SOURCE, OUT, *READING, *WRITING))
