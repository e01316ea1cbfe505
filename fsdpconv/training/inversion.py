"""From the published names to a trainer's own, by the rules that read its checkpoints, turned round."""

import re
from collections.abc import Callable, Collection

from fsdpconv.errors import AmbiguousError, UnsupportedError
from fsdpconv.job import Job
from fsdpconv.matching.forms import Form, Forms
from fsdpconv.model import roles
from fsdpconv.model.config import Config, Library
from fsdpconv.names.rules import Rule, Table
from fsdpconv.names.trainer import SavedRun, Trainer
from fsdpconv.pipeline.prediction_layers import prediction_layers
from fsdpconv.pipeline.results import Result
from fsdpconv.tensors.dtypes import F32
from fsdpconv.tensors.lazy import MetaTensor, Tensors
from fsdpconv.text import plural, some
from fsdpconv.training.in_memory import in_memory


def config_for(trainer: Trainer, model_types: Collection[str], result: Result) -> Config:
    config = result.config
    if config is None or config.library is not Library.TRANSFORMERS:
        raise AmbiguousError(f"{trainer.name}'s names follow from the model's config.json. Name one with --model.")
    if config.model_type not in model_types:
        raise UnsupportedError(
            f"'{config.model_type}' cannot be given {trainer.name}'s names, which are for {some(model_types, 40)}."
        )
    return config


def later_layers(result: Result, config: Config) -> range:
    """For the prediction layers that follow the model's own, their numbers from 0."""
    depth = config.number("num_hidden_layers") or 0
    return range(
        max([roles.layer_of(name) or 0 for name in prediction_layers(result.tensors, config)], default=0) + 1 - depth
    )


def inverse_table(
    trainer: Trainer, config: Config, signs: Collection[str], rank: Callable[[Rule], int], job: Job
) -> Table:
    """The trainer's rules are made for a checkpoint that has the names `signs`.

    Of several spellings of a tensor, that with the highest `rank` is taken, and then the first.
    """
    run = SavedRun(dict.fromkeys(signs, MetaTensor(F32, ())), config, is_named=True)
    # A prediction layer is published as one more layer, for which the rules of the others would do too.
    rules = sorted(trainer.rules(run), key=lambda rule: (rule.before[0].startswith("mtp"), rank(rule)), reverse=True)
    job.notes.add(run.problems)
    return Table([rule.inverse() for rule in rules])


def translated(
    trainer: Trainer, table: Table, result: Result, config: Config, job: Job, *, keeps_ties: bool
) -> Tensors:
    def is_known(form: Form) -> bool:
        return all(table.rules_for([re.sub(r"\{\w+\}", "0", name)]) for name in form.names)

    def known_form(forms: Forms) -> Form:
        return next(filter(is_known, (forms.memory, forms.published, *forms.others)), forms.published)

    model = in_memory(result, known_form)
    tensors = {
        name: tensor
        for name, tensor in model.weights.tensors.items()
        if (keeps_ties or model.first_names.get(name, name) == name) and not roles.is_buffer(name)
    }
    translation, later = table.translate(tensors), prediction_layers(tensors, config)
    spare = [name for name in translation.unmatched if name in later]
    # The prediction layers share the model's embedding and head, and are only published with copies of those.
    if lost := [name for name in spare if not name.endswith(("embed_tokens.weight", "shared_head.head.weight"))]:
        job.notes.tell(f"Left out the prediction layers ({plural(len(lost), 'tensor')}), which {trainer.name} lacks.")
    if unplaced := [name for name in translation.unmatched if name not in later]:
        raise UnsupportedError(
            f"{trainer.name}'s {config.model_type} has no place for {some(unplaced, 2)}. If the model runs as well "
            "without, leave that out with --exclude."
        )
    if unjoined := translation.incomplete + translation.mismatched:
        raise UnsupportedError(
            f"{trainer.name} joins {some(unjoined, 2)} with others, which are absent or have another shape or dtype."
        )
    return {name: translation.tensors[name] for name in translation.tensors if name not in spare}
