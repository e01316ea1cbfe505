"""Which trainer saved a checkpoint, going by the files around it and the keys in it."""

import re

from fsdpconv.model.folders import Folder
from fsdpconv.readers.checkpoint import Checkpoint
from fsdpconv.readers.format import Candidate
from fsdpconv.readers.subtrees import top_keys

# The first that matches is taken, so a trainer stands before the libraries that it is built on.
_BY_FILE = {
    "verl": r"model_world_size_\d+_rank_\d+\.pt|fsdp_config\.json|transformer_config\.json|dist_ckpt",
    "NeMo Automodel": r"fqn_to_file_index_mapping\.json",
    "NeMo": r"context",
    "Megatron Bridge": r"run_config\.yaml",
    "transformers' Trainer": r"trainer_state\.json",
    "accelerate": r"pytorch_model_fsdp(_\d+|\.bin)|random_states_\d+\.pkl",
    "fairseq2": r"sdp_\d+\.pt",
    "gpt-fast": r"model\.pth",
    "Meta": r"consolidated\.\d\d\.pth",
}
_BY_KEY = {
    "torchtitan": {"train_state"},
    "Lightning": {"pytorch-lightning_version"},
    "nanoGPT": {"model_args", "best_val_loss"},
    "OLMo": {"modules"},
}


def trainer_of(candidate: Candidate, checkpoint: Checkpoint, folders: list[Folder]) -> str | None:
    beside = [folder for folder in folders if folder.beside_checkpoint]
    keys = set(top_keys(checkpoint))
    if known := next((trainer for trainer, signs in _BY_KEY.items() if signs <= keys), None):
        return known
    if any(path[:2] == ("state", "timestamp") for path in checkpoint.values):
        return "Composer"
    if checkpoint.format == "dcp" and beside and "params.json" in beside[0].names:
        return "lingua"
    # Another single file in the folder says nothing of this one.
    around = [name for folder in beside for name in (*folder.names, *folder.subfolders) if not name.endswith(".pth")]
    names = [candidate.place.name, *(file.name for file in candidate.files[:1]), *around]
    return next((trainer for trainer, sign in _BY_FILE.items() if any(re.fullmatch(sign, n) for n in names)), None)
