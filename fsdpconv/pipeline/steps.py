"""The one list of steps. Every job runs it, or a stretch of it, so that no two can disagree."""

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import NamedTuple

from fsdpconv.containers.unpickler import collector_paused
from fsdpconv.job import Job
from fsdpconv.pipeline import (
    adapter,
    assets,
    base,
    edits,
    embedder,
    finishing,
    fitting,
    flat,
    lora,
    naming,
    soundness,
    stored,
    ties,
    values,
)
from fsdpconv.weights import Kind, Weights

Action = Callable[[Weights, Job], Weights]

_MODELS = (Kind.MODEL,)
_TRAINED = (Kind.MODEL, Kind.ADAPTER, Kind.PEFT_STATE)
_ANYTHING = tuple(Kind)


class Step(NamedTuple):
    action: Action
    kinds: tuple[Kind, ...]
    """What it is for. Anything else passes it by."""


STEPS = (
    # The tensors as the model had them in training. `inspect --tensors` lists these names.
    Step(stored.account_for_values, _MODELS),
    Step(stored.unwrap, _MODELS),
    Step(flat.find_flat_parameters, _MODELS),
    Step(stored.require_whole_checkpoint, _ANYTHING),
    Step(stored.with_config, _MODELS),
    Step(flat.cut_flat_parameters, _MODELS),
    Step(values.watch_stored, _MODELS),
    # The tensors that the user asked for, under the names that they will be written with.
    Step(edits.exclude_stored, _ANYTHING),
    Step(embedder.set_modules_aside, _MODELS),
    Step(lora.apply_lora, _MODELS),
    Step(edits.edit_stored, _ANYTHING),
    Step(naming.recognise_names, _MODELS),
    Step(naming.drop_bookkeeping, _MODELS),
    Step(fitting.fit_to_model, _MODELS),
    Step(naming.publish_names, _MODELS),
    Step(base.fill_missing, _MODELS),
    Step(edits.edit_published, _ANYTHING),
    # Whether they are sound. Only these tensors count: one that was left out may be damaged.
    Step(soundness.require_readable, _ANYTHING),
    Step(soundness.refuse_fragments, _TRAINED),
    Step(soundness.compare_copies, _ANYTHING),
    Step(fitting.hold_against_model, _MODELS),
    Step(adapter.hold_adapter_against_model, (Kind.ADAPTER,)),
    Step(lora.hold_against_its_config, _TRAINED),
    Step(lora.confirm_lora, _TRAINED),
    Step(soundness.probe_stored, _TRAINED),
    # As they will be written.
    Step(ties.drop_tied_copies, _MODELS),
    Step(embedder.bring_modules_back, _TRAINED),
    Step(finishing.cast, _ANYTHING),
    Step(finishing.update_config, (Kind.MODEL, Kind.PEFT_STATE)),
    Step(assets.gather_assets, _TRAINED),
    Step(values.watch_result, _ANYTHING),
)

FOR_A_STATE_DICT = (ties.drop_tied_copies, assets.gather_assets)
"""What to skip where the result is no folder, and a tied tensor has all its names."""


def advance(weights: Weights, job: Job, *, through: Action | None = None, skip: Collection[Action] = ()) -> Weights:
    """Go on from the step after the last one done, up to and including `through`, or else to the end."""
    actions = [step.action for step in STEPS]
    stop = len(STEPS) if through is None else actions.index(through) + 1
    with collector_paused():
        for step in STEPS[weights.steps_done : stop]:
            if weights.kind in step.kinds and step.action not in skip:
                weights = step.action(weights, job)
    return replace(weights, steps_done=stop)


def run(job: Job, *, through: Action | None = None, skip: Collection[Action] = ()) -> Weights:
    return advance(stored.select_subtree(job), job, through=through, skip=skip)
