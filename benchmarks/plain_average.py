"""The usual way to average DCP checkpoints: load each whole, and add it up in fp32. plain_average.py OUT SRC..."""

import sys
import warnings
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file

warnings.simplefilter("ignore")
out, *sources = map(Path, sys.argv[1:])
entries = dcp.FileSystemReader(sources[0]).read_metadata().state_dict_metadata
state = {name: torch.empty(entry.size, dtype=entry.properties.dtype) for name, entry in entries.items()}
totals = {name: torch.zeros(tensor.shape) for name, tensor in state.items()}
for source in sources:
    dcp.load(state, checkpoint_id=source, no_dist=True)
    for name, tensor in state.items():
        totals[name] += tensor
out.mkdir()
save_file(
    {name: state[name].copy_(total.div_(len(sources))) for name, total in totals.items()}, out / "model.safetensors"
)
