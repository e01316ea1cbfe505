"""The folder that PeftModel.from_pretrained opens."""

from fsdpconv import jsonfile
from fsdpconv.job import Job
from fsdpconv.lora.adapter_config import adapter_config
from fsdpconv.pipeline.results import Result
from fsdpconv.weights import Kind
from fsdpconv.writers.layouts.diffusers import DIFFUSERS, lora_file, lora_prefix
from fsdpconv.writers.layouts.layout import ADAPTER, ADAPTER_CONFIG, Layout
from fsdpconv.writers.layouts.safetensors_files import one_file
from fsdpconv.writers.layouts.transformers import split_modules
from fsdpconv.writers.plan import PlannedFile


def _weight_files(result: Result, job: Job, max_shard_size: int) -> list[PlannedFile]:
    """PEFT reads an adapter from one file only."""
    assert result.resolved.lora is not None
    peft, given, model, _ = result.resolved.lora
    base = job.options.model or (result.config.fields.get("_name_or_path") if result.config else None)
    settings = adapter_config(peft, given, model, base or None)
    tensors, files = split_modules(result)
    if component := lora_prefix(result, job):
        files.append(lora_file(result, settings, component, job))
    elif job.is_in_pipeline or DIFFUSERS.applies(result):
        job.notes.tell("load_lora_weights does not adapt this kind of model. Open it with PeftModel.from_pretrained.")
    return [one_file(ADAPTER, tensors), PlannedFile(ADAPTER_CONFIG, [jsonfile.render(settings)]), *files]


PEFT = Layout(lambda result: result.kind is Kind.ADAPTER, _weight_files)
