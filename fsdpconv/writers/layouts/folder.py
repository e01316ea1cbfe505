"""Plans an output folder, in the layout of the library that the weights are for."""

from collections.abc import Collection

from fsdpconv.codes import Code
from fsdpconv.errors import AmbiguousError, OutputError
from fsdpconv.job import Job
from fsdpconv.lora.settings import DIFFUSERS_FILE
from fsdpconv.model import diffusers
from fsdpconv.model.assets.chat_template import TEMPLATE_FOLDER
from fsdpconv.model.assets.collection import is_asset
from fsdpconv.model.assets.file import Assets
from fsdpconv.model.folders import CONFIG
from fsdpconv.model.transformers4 import needed_changes
from fsdpconv.pipeline.results import Result
from fsdpconv.storage.base import Place
from fsdpconv.text import some
from fsdpconv.weights import Kind
from fsdpconv.writers.layouts.diffusers import DIFFUSERS
from fsdpconv.writers.layouts.layout import ADAPTER_CONFIG, ENTRY_POINTS, in_mistrals_format, is_weight_file
from fsdpconv.writers.layouts.other_library import OTHER_LIBRARY
from fsdpconv.writers.layouts.peft import PEFT
from fsdpconv.writers.layouts.transformers import TRANSFORMERS
from fsdpconv.writers.plan import Plan, PlannedFile

# The first that applies is taken.
LAYOUTS = (PEFT, DIFFUSERS, OTHER_LIBRARY, TRANSFORMERS)


def plan_folder(result: Result, job: Job, max_shard_size: int, out: Place | None, existing: Collection[str]) -> Plan:
    """`existing` names what lies in `out` now. A repository on the Hub has no place."""
    if not result.tensors:
        raise AmbiguousError(f"There is no tensor under --key '{job.options.key}'. to-torch also writes other values.")
    layout = next(layout for layout in LAYOUTS if layout.applies(result))
    files = layout.weight_files(result, job, max_shard_size)
    if out and any(folder.identity() == out.identity() for folder in job.candidate.folders):
        return _into_own_folder(files, result, job, out, existing)
    if diffusers.INDEX in existing:
        raise OutputError(f"OUT is {out}, a whole pipeline, and the result is one component. Name that one's folder.")
    refuse_base(out, job)
    files += copies(result.assets)
    # Beside old .bin files, the new config alone would make a folder that loads.
    has_old_pickles = any("pytorch_model" in name and ".bin" in name for name in existing)
    mistrals = in_mistrals_format(existing)

    def is_of_the_older_model(name: str) -> bool:
        return is_weight_file(name) or is_asset(name) or name in mistrals

    entry_points = (*ENTRY_POINTS, CONFIG) if has_old_pickles else ENTRY_POINTS
    return Plan(files, entry_points, is_of_the_older_model, (TEMPLATE_FOLDER,))


def copies(assets: Assets) -> list[PlannedFile]:
    return [PlannedFile(name, [file.contents], origin=file.origin) for name, file in assets.items()]


def refuse_base(out: Place | None, job: Job) -> None:
    if out and job.base and job.base.folder.identity() == out.identity():
        raise OutputError(f"OUT is {out}, the base model that is being read. Choose another OUT.")


def _into_own_folder(files: list[PlannedFile], result: Result, job: Job, out: Place, existing: Collection[str]) -> Plan:
    """A conversion into the source's own folder only adds weight files."""
    needed = needed_changes(result.config) if result.config else []
    if changes := [change for change in needed if not change.for_serving]:
        raise OutputError(
            f"Converting {out} into its own folder would have to change its config.json "
            f"({some(changes, 2)}), and a source is never changed. Choose another OUT."
        )
    # Without `torch_dtype`, a reader takes the dtype of the weights.
    unsaid = [f"config.json ({change})" for change in needed if change.path[-1] != "torch_dtype"]
    if unsaid := unsaid + [f"{name} ({file.differs_in})" for name, file in result.assets.items() if file.differs_in]:
        job.notes.report(
            Code.SETTINGS,
            f"Not every reader would serve {out} as it was trained without a change to {some(unsaid, 2)}, and a source "
            "is never changed.",
            "Choose another OUT.",
        )
    job.notes.tell("OUT is the source's own folder, so only weight files are added.")
    spared = {ADAPTER_CONFIG, DIFFUSERS_FILE}.intersection(existing) if result.kind is Kind.ADAPTER else set()
    added = [
        file for file in files if file.name not in spared and not ("/" in file.name and (out / file.name).is_file())
    ]
    return Plan(added, ENTRY_POINTS, lambda name: is_weight_file(name) and name not in spared)
