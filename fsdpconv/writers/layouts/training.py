"""Plans the folder of to-dcp."""

from collections.abc import Collection

from fsdpconv.errors import OutputError
from fsdpconv.job import Job
from fsdpconv.model.assets.chat_template import TEMPLATE_FOLDER
from fsdpconv.model.assets.collection import is_asset
from fsdpconv.readers.dcp.format import METADATA, OWN_DATA_FILE
from fsdpconv.regexes import regex
from fsdpconv.storage.base import Place
from fsdpconv.training import targets
from fsdpconv.training.progress import PROGRESS_FILE
from fsdpconv.training.targets import Resumable
from fsdpconv.writers.layouts.dcp_files import dcp_files
from fsdpconv.writers.layouts.folder import copies, refuse_base
from fsdpconv.writers.layouts.layout import ENTRY_POINTS, is_weight_file
from fsdpconv.writers.layouts.pickling import torch_save
from fsdpconv.writers.plan import Plan, PlannedFile

_DCP_FOLDERS = (targets.OPTIMIZER_FOLDER, targets.MODEL_FOLDER, targets.RELEASE)
# The weights come after their optimizer, so that they never load without it.
_ENTRY_POINTS = (*ENTRY_POINTS, *(f"{folder}/{METADATA}" for folder in _DCP_FOLDERS), METADATA, targets.TRACKER)
# We write none of these, and a trainer would load them with the new weights, or in their place.
_OF_A_RUN = regex(r"iter_[0-9]+|optimizer\.(pt|bin)|(rng_state|random_states).*|pytorch_model.*\.bin")


def plan_training(result: Resumable, job: Job, max_shard_size: int, out: Place, existing: Collection[str]) -> Plan:
    homes = [
        home for folder in job.candidate.folders for home in (folder, *[folder.parent] * (folder.name in _DCP_FOLDERS))
    ]
    if any(home.identity() == out.identity() for home in homes):
        raise OutputError(f"OUT is {out}, the checkpoint that is being read. Choose another OUT.")
    refuse_base(out, job)
    is_ours = targets.MODEL_FOLDER in existing
    for name in existing:
        if _OF_A_RUN.fullmatch(name) or (PROGRESS_FILE.fullmatch(name) and not is_ours):
            raise OutputError(
                f"OUT is {out}, a trainer's folder with {name}. Did you forget OUT? Name a new folder last."
            )

    files = [file for folder, state in result.folders.items() for file in dcp_files(folder, state, max_shard_size)]
    for name, contents in result.files.items():
        files.append(PlannedFile(name, [contents if isinstance(contents, bytes) else _saved(contents)]))
    return Plan([*files, *copies(result.assets)], _ENTRY_POINTS, _is_replaced, (*_DCP_FOLDERS, TEMPLATE_FOLDER))


def _saved(value: object) -> bytes:
    return b"".join(each if isinstance(each, bytes) else each.read() for each in torch_save(value))


def _is_replaced(name: str) -> bool:
    is_data = OWN_DATA_FILE.fullmatch(name.rpartition("/")[2]) is not None
    is_beside = name in (*_ENTRY_POINTS, *targets.MEGATRON_FILES) or bool(PROGRESS_FILE.fullmatch(name))
    return is_data or is_beside or is_weight_file(name) or is_asset(name)
