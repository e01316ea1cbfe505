"""From stored tensors to the ones that the user asked for."""

from dataclasses import dataclass

from fsdpconv.api.source import Source
from fsdpconv.checks.integrity import require_agreeing_copies
from fsdpconv.containers.unpickler import collector_paused
from fsdpconv.errors import AmbiguousError, Error
from fsdpconv.model import shapes
from fsdpconv.model.config import Config
from fsdpconv.tensors.lazy import Tensors, spot_check
from fsdpconv.tensors.stored import plan_reads
from fsdpconv.text import plural, some
from fsdpconv.transforms import base_weights, casting, hub_names
from fsdpconv.transforms.edits import Edits
from fsdpconv.transforms.lora import adapter, merge
from fsdpconv.transforms.lora.settings import Settings, find_settings
from fsdpconv.transforms.lora.split import PeftTensors, has_adapters, split_peft


@dataclass
class Prepared:
    tensors: Tensors
    adapter: tuple[PeftTensors, Settings] | None = None
    is_model: bool = True
    """False for an adapter, for PEFT's tensors kept as stored, and for training state."""


def prepare(source: Source, *, read_replicas: bool = True, naming_config: Config | None = None) -> Prepared:
    """Apply the reading options, except for the cast. `naming_config` stands in where the source has no config."""
    options, notes = source.options, source.notes
    edits = Edits(options.include, options.exclude, options.rename)
    with collector_paused():
        prepared = _with_lora(edits.exclude(source.tensors), source)
        tensors = edits.apply(prepared.tensors, last=False)
        if not edits.awaits_names:
            spot_check(tensors.values())
        if prepared.is_model and options.names == "hub":
            published = source.checkpoint.published
            tensors = hub_names.to_hub(tensors, source.config or naming_config, notes, published=published)
        if prepared.is_model:
            tensors = _beside_base(tensors, source, edits)
        check_again = edits.awaits_names or options.fill_missing
        tensors = edits.apply(tensors, last=True)
        edits.finish(tensors, notes)
        if check_again:
            spot_check(tensors.values())
        if source.open_files.has_remote:
            plan_reads(tensors.values())
        if not source.selection.is_training_state:
            shapes.refuse_fragments(tensors)
        require_agreeing_copies(tensors, source.checkpoint, notes, read=read_replicas)
    if damage := source.checkpoint.partial_damage:
        notes.warn(f"The tensors asked for are whole, but other state is not: {damage[0]}")
    if prepared.is_model:
        _against_config(tensors, source, partial=edits.selects)
    prepared.tensors = tensors
    return prepared


def with_dtype(tensors: Tensors, source: Source) -> Tensors:
    dtype = source.options.dtype
    return casting.cast(tensors, dtype, source.options.keep_fp32, source.notes) if dtype else tensors


def _with_lora(tensors: Tensors, source: Source) -> Prepared:
    options = source.options
    if source.selection.is_training_state:
        return Prepared(tensors, is_model=False)
    if not has_adapters(tensors):
        if options.lora == "adapter":
            raise AmbiguousError(f"{source.candidate} holds no LoRA tensors, so there is no adapter to write.")
        if options.lora == "merge" or options.lora_alpha or options.lora_config:
            source.notes.warn(f"{source.candidate} holds no LoRA tensors, so nothing is merged.")
        return Prepared(tensors)
    if options.lora == "keep":
        return Prepared(tensors, is_model=False)
    split = split_peft(tensors)
    file = source.open_files.place(options.lora_config) if options.lora_config else None
    settings = find_settings(source.folders, file, options.lora_alpha)
    source.recipe.append(settings.fields)
    if options.lora == "adapter" or (options.lora == "auto" and not split.holds_base):
        return Prepared(adapter.adapter_tensors(split, settings, source.config), (split, settings), is_model=False)
    merged = merge.merge(
        split, settings, source.config, lambda: source.required_base_tensors("--lora merge"), source.notes
    )
    return Prepared(merged)


def _beside_base(tensors: Tensors, source: Source, edits: Edits) -> Tensors:
    """Compare with the headers of --model, and take from it what --fill-missing asks for."""
    options, notes = source.options, source.notes
    try:
        base = source.required_base_tensors("--fill-missing") if options.fill_missing else source.base_tensors
    except Error as error:
        if options.fill_missing:
            raise
        notes.warn(f"Names were not compared with the weights of --model: {error}")
        return tensors
    if not base:
        return tensors
    published = tensors if options.names == "hub" else hub_names.quietly(tensors, source.config)
    base = base_weights.spelled_like(base, published)
    absent = base_weights.missing_from(published, base, source.config) if options.fill_missing else []
    if absent and len(absent) == len(base):
        raise AmbiguousError(
            f"No name in the checkpoint ({some(tensors, 2)}) is one of --model's ({some(base, 2)}), so --fill-missing "
            "would only copy the base model. Match the names with --rename."
        )
    filled = {name: base[name] for name in absent}
    if filled:
        notes.tell(f"Took {plural(len(filled), 'tensor')} from {options.model}: {some(filled, 3)}.")
    if not edits.selects:
        base_weights.report_differences(published | filled, base, source.config, str(options.model), notes)
    return tensors | filled


def _against_config(tensors: Tensors, source: Source, *, partial: bool) -> None:
    inferred = source.checkpoint.shapes_inferred
    if source.config:
        shapes.reconcile(tensors, source.config, source.notes, shapes_inferred=inferred)
        if not partial:
            shapes.warn_of_gaps(tensors, source.config, source.notes)
    elif inferred:
        source.notes.warn(
            "These files store no global shapes, so without a config (--model) a lost last rank goes unseen."
        )
