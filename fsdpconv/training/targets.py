"""What each trainer is given: its folders, the keys in them, and the files beside them."""

from dataclasses import dataclass, replace

from fsdpconv import jsonfile
from fsdpconv.codes import Code
from fsdpconv.errors import AmbiguousError, UnsupportedError
from fsdpconv.job import Job
from fsdpconv.matching.sources import BaseHeaders
from fsdpconv.model.families import is_renamed
from fsdpconv.pipeline.results import Result
from fsdpconv.readers.checkpoint import KeyPath
from fsdpconv.tensors.lazy import LazyTensor
from fsdpconv.text import some
from fsdpconv.training.in_memory import InMemory, in_memory
from fsdpconv.training.optimizer.finding import find_optimizer
from fsdpconv.training.optimizer.moving import Optimizer, move_optimizer, refusing
from fsdpconv.training.progress import progress_of
from fsdpconv.weights import Kind

MODEL_FOLDER, OPTIMIZER_FOLDER, RELEASE = "pytorch_model_fsdp_0", "optimizer_0", "release"
TRACKER = "latest_checkpointed_iteration.txt"
MEGATRON_FILES: dict[str, object] = {
    f"{RELEASE}/metadata.json": jsonfile.render({"sharded_backend": "torch_dist", "sharded_backend_version": 1}),
    f"{RELEASE}/common.pt": {"checkpoint_version": 3.0, "iteration": 0},
    TRACKER: RELEASE.encode(),
}

StateDict = dict[KeyPath, object]


@dataclass(frozen=True, kw_only=True)
class Resumable(Result):
    """Its `tensors` still have their published names. Those in `folders` are made of them."""

    folders: dict[str, StateDict]
    """By the start of their files' names."""
    files: dict[str, object]
    """Bytes, or a value for torch.save."""
    how_to_load: str

    def written_weights(self) -> list[LazyTensor]:
        entries = (entry for state in self.folders.values() for entry in state.items())
        return [value for path, value in entries if isinstance(value, LazyTensor) and path[0] != "optimizer"]


def for_training(result: Result, target: str, job: Job, *, with_optimizer: bool) -> Resumable:
    _refuse_other_kinds(result)
    if target in ("torch", "accelerate"):
        model = in_memory(result)
        _report_what_would_not_load(model, result, job)
        optimizer = move_optimizer(result, model, job) if with_optimizer else None
        if with_optimizer and optimizer is None:
            job.notes.tell("No optimizer's state was found, so the result has the weights alone.")
        return _for_pytorch(result, model, optimizer, job, is_accelerate=target == "accelerate")
    if with_optimizer:
        with refusing(job):
            if find_optimizer(job):
                raise UnsupportedError(f"--for {target} takes weights alone.")
    if target == "torchtitan":
        from fsdpconv.training.torchtitan import torchtitan_weights

        state: StateDict = {(name,): tensor for name, tensor in torchtitan_weights(result, job).items()}
        how = "Give the folder to torchtitan 0.4 as checkpointer.initial_load_path. Earlier releases have other names."
        return Resumable(**vars(result), folders={"": state}, files={}, how_to_load=how)
    from fsdpconv.training.megatron import megatron_state

    state = {(name,): value for name, value in megatron_state(result, job).items()}
    how = "Give the folder to Megatron as --load, with --ckpt-format torch_dist and --dist-ckpt-strictness log_all."
    return Resumable(**vars(result), folders={f"{RELEASE}/": state}, files=MEGATRON_FILES, how_to_load=how)


def _refuse_other_kinds(result: Result) -> None:
    if result.kind is Kind.ADAPTER:
        raise AmbiguousError(
            "This is an adapter alone. Pass --lora merge to train the whole model from it, or --lora keep for its "
            "tensors as they are stored."
        )
    if result.kind is Kind.TRAINING_STATE or not result.tensors:
        raise AmbiguousError("What was selected holds no weights. to-dcp finds the optimizer's state by itself.")
    if result.quantized_modules() and result.kind is Kind.MODEL:
        raise UnsupportedError("A trainer would take these quantized codes for weights. Add --dequantize.")
    if result.resolved.modules and result.resolved.modules.tensors:
        raise UnsupportedError("The modules that sentence-transformers has after its transformer cannot be written.")


def _report_what_would_not_load(model: InMemory, result: Result, job: Job) -> None:
    match, config = result.resolved.match, result.config
    if result.kind is not Kind.MODEL or job.options.names == "stored":
        return
    if config and is_renamed(config.model_type) and (match is None or isinstance(match.source, BaseHeaders)):
        message = f"transformers 5 holds {config.model_type} under other names, which could not be worked out here."
        job.notes.report(Code.UNCHECKED, message)
    elif match and (absent := [name for name in match.architecture.parameters if name not in model.weights.tensors]):
        job.notes.report(
            Code.FEW_LOADERS,
            f"The model's state dict also has {some(absent, 2)}, which the source lacks. Take that out of the state "
            "dict before you load, or dcp.load will fail.",
            tensors=absent,
        )


def _for_pytorch(
    result: Result, model: InMemory, optimizer: Optimizer | None, job: Job, *, is_accelerate: bool
) -> Resumable:
    weights: StateDict = {("model", name): tensor for name, tensor in model.weights.tensors.items()}
    state: StateDict = {}
    if optimizer:
        for name, fields in optimizer.states.items():
            state |= {("optimizer", "state", name, field): tensor for field, tensor in fields.items()}
        # As one item, so that it need not have every field that the new optimizer's groups have.
        state["optimizer", "param_groups"] = optimizer.groups
        result = replace(result, moments=optimizer.moments, fingerprint=(*result.fingerprint, optimizer.versions))
        job.notes.tell(optimizer.description)
    if not is_accelerate:
        keys = (
            '{"model": ..., "optimizer": ...} from get_state_dict'
            if optimizer
            else '{"model": get_model_state_dict(model)}'
        )
        how = f"Load it with torch.distributed.checkpoint.load into {keys}, on any number of ranks."
        return Resumable(**vars(result), folders={"": weights | state}, files={}, how_to_load=how)

    folders, files = {f"{MODEL_FOLDER}/": weights}, dict[str, object]()
    how = "accelerate.utils.load_fsdp_model"
    if optimizer:
        folders[f"{OPTIMIZER_FOLDER}/"] = state
        state["optimizer", "param_groups"], copies, files, how = progress_of(optimizer, job)
        result = replace(result, assets=result.assets | copies)
    how = f"Load it with {how}, under SHARDED_STATE_DICT."
    return Resumable(**vars(result), folders=folders, files=files, how_to_load=how)
