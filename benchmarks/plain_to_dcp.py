"""A safetensors folder to DCP in torch's own way: python plain_to_dcp.py SRC OUT"""

import sys
from pathlib import Path

import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file

state = {name: tensor for path in Path(sys.argv[1]).glob("*.safetensors") for name, tensor in load_file(path).items()}
dcp.save({"model": state}, storage_writer=dcp.FileSystemWriter(sys.argv[2], sync_files=False), no_dist=True)
