"""Builds one class many times, each with another field of its config changed."""

import copy
import dataclasses
import json
import re
import signal
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import product

import torch
from transformers.initialization import no_init_weights

from fsdpconv.matching import observation
from fsdpconv.matching.conversions import observe_conversions
from fsdpconv.model.meta import config_of
from scripts.model_table import tracing

_MOST_LAYERS = 8
_MOST_PAIRS = 12
_SECONDS_A_BUILD = 60
_LAYERS = re.compile(r"(num|n)_(hidden_|encoder_|decoder_)?layers?|depth|(encoder|decoder)_layers")
_WIDTHS = re.compile(r".*(hidden_size|hidden_dim|d_model|n_embd|embed_dim|embedding_size|width)|dim")
_SIZES = re.compile(r".*(size|sizes|dim|dims|heads|rank|channels|experts|embeddings|positions|width|d_[a-z]+|n_embd)")
# These never decide which tensors there are, and there are many of them.
_IRRELEVANT = re.compile(
    r".*(dropout|pdrop|drop_|_eps$|epsilon|token_id|token_index|initializer|init_std|rope_|output_(hidden|att)"
    r"|return_dict|use_cache|dtype|model_type|id2label|label2id|problem_type|architectures|transformers_version"
    r"|chunk_size|name_or_path|sub_configs|_plan$|quantization|per_layer_config|is_heterogeneous|is_encoder_decoder)"
)
# Values that a constructor does not give away by comparing with them.
_HINTS = {"feed_forward_proj": ["gated-gelu", "relu"], "mlp_only_layers": [[1, 4]], "num_labels": [5]}


@dataclass
class Sample:
    """One build."""

    stated: dict
    """The config, as config.json would have it."""
    change: tuple | None
    """The field that differs from the first sample's, and its value."""
    parameters: dict
    sizes: dict
    ties: dict
    trace: tracing.Trace

    @property
    def outline(self):
        return self.parameters, self.sizes, self.ties


@contextmanager
def _time_limit():
    def stop(*_):
        raise TimeoutError

    previous = signal.signal(signal.SIGALRM, stop)
    signal.alarm(_SECONDS_A_BUILD)
    try:
        yield
    finally:
        signal.alarm(0)
        signal.signal(signal.SIGALRM, previous)


def _as_stated(config):
    return json.loads(config.to_json_string(use_diff=False))


def build(kind, fields, change=None):
    """The sample, and the model. Raises whatever transformers raises for a config that it does not like."""
    config = config_of(kind, fields)
    stated = _as_stated(config)
    with _time_limit(), torch.device("meta"), no_init_weights(), tracing.tracing(config) as trace:
        model = kind(config)
    model.tie_weights()
    state = observation.state_of(model)
    sizes = {name: tracing.sizes_of(tensor, trace) for name, tensor in state.items()}
    trace.sizes.clear()
    parameters, ties = observation.parameters_of(model, state), observation.ties_of(model, state)
    return Sample(stated, change, parameters, sizes, ties, trace), model


def conversions_of(model):
    """With the numbers in their operations traced."""
    with tracing.tracing(model.config):
        return observe_conversions(model, observation.state_of(model))


def sections(fields, path=()):
    yield path, fields
    for key, value in fields.items():
        if isinstance(value, dict) and "model_type" in value:
            yield from sections(value, (*path, key))


def _resize_layers(section, name, count):
    """Lists with an entry for each layer follow, and keep every kind of entry that they had."""
    old, section[name] = section[name], count
    for key, values in section.items():
        if isinstance(values, list) and len(values) == old and old > 2:
            kept = [values[index % old] for index in range(count)]
            lost = [value for index, value in enumerate(values) if value not in kept and value not in values[:index]]
            section[key] = kept[: count - len(lost)] + lost if len(lost) < count // 2 else kept


def with_few_layers(fields, most=_MOST_LAYERS):
    fields = copy.deepcopy(fields)
    for _, section in sections(fields):
        for name, value in list(section.items()):
            if _LAYERS.fullmatch(name) and type(value) is int and value > most:
                _resize_layers(section, name, most)
    return fields


def changed(fields, name, value):
    fields = copy.deepcopy(fields)
    *path, key = name.split(".")
    section = fields
    for step in path:
        section = section[step]
    if key == "num_labels":
        section |= {"id2label": {str(label): str(label) for label in range(value)}, "label2id": None}
    elif _LAYERS.fullmatch(key) and type(section.get(key)) is int and type(value) is int:
        _resize_layers(section, key, value)
    else:
        section[key] = value
    return fields


def _scaled(fields, pattern, factor):
    fields = copy.deepcopy(fields)
    for _, section in sections(fields):
        for name, value in section.items():
            if pattern.fullmatch(name) and type(value) is int and value > 1:
                section[name] = value * factor
            elif pattern.fullmatch(name.removesuffix("s")) and isinstance(value, list):
                section[name] = [item * factor if type(item) is int else item for item in value]
    return fields


def _may_be_none(config, name):
    *path, key = name.split(".")
    section = dict(tracing.sections_of(config)).get(".".join(path))
    types = {each.name: str(each.type) for each in dataclasses.fields(section)} if section else {}
    return "None" in types.get(key, "") or "Optional" in types.get(key, "")


def _other_values(name, value, first, config, lengths):
    key, compared = name.rpartition(".")[2], first.trace.compared
    if key in _HINTS:
        return _HINTS[key]
    if isinstance(value, bool):
        return [not value]
    if value is None:
        return [True, 16, 48]  # Whichever builds first.
    if isinstance(value, str):
        return sorted(compared.get(name, set()) - {str.__str__(value)})[:4]
    if isinstance(value, list | tuple) and value and all(isinstance(item, str) for item in value):
        kinds = sorted(compared.get(name, set()) | {str.__str__(item) for item in value})[:5]
        return [[kinds[(index + index // 3) % len(kinds)] for index in range(len(value))]] if len(kinds) > 1 else []
    if isinstance(value, list | tuple) and all(type(item) is int for item in value) and set(value) & lengths:
        return [[item + 1 + index for index, item in enumerate(value)]]
    return _other_numbers(name, value, name in compared, config, lengths) if isinstance(value, int) else []


def _other_numbers(name, value, is_tested, config, lengths):
    values = [value + 1] if {value - 1, value, value + 1, 2 * value} & lengths else []
    if is_tested:
        values += [0, 1, 2, 3] if value <= _MOST_LAYERS else [0]
    if _may_be_none(config, name):
        values.append(None)
    return [other for other in dict.fromkeys(values) if other != value]


def list_lengths(names):
    """How many members each numbered container has, by its name with a trailing stem such as `layers.`."""
    members = {}
    for name in names:
        for match in re.finditer(r"(?:^|(?<=[._]))([0-9]+)(?=\.|$)", name):
            members.setdefault(name[: match.start()], set()).add(int(match[1]))
    return {container: max(numbers) + 1 for container, numbers in members.items()}


def vary(kind, fields, first, config, harmless):
    """Samples beside `first`. `harmless` holds the changes that did nothing to another class that read their field."""
    lengths = set(list_lengths(first.parameters).values())
    read = {name: value for name, value in first.trace.read.items() if not _IRRELEVANT.match(name)}
    for key in _HINTS.keys() & fields.keys() | {"tie_word_embeddings"}:
        read.setdefault(key, fields.get(key, False))
    samples = []
    for name, value in sorted(read.items()):
        for other in _other_values(name, value, first, config, lengths):
            if repr((name, other)) in harmless and not name.endswith(("tie_word_embeddings", "num_labels")):
                continue
            try:
                samples.append(build(kind, changed(fields, name, other), (name, other))[0])
            except Exception:
                harmless.add(repr((name, other)))
                continue
            if samples[-1].outline == first.outline:
                harmless.add(repr((name, other)))
            elif value is None and other is not True:
                break
    return [*samples, *_combined(kind, fields, first, samples), *_resized(kind, fields)]


def _combined(kind, fields, first, samples):
    """A tensor that one change brings in may have sizes that another decides, as a bias has with head_dim."""
    switches = [sample for sample in samples if type(sample.change[1]) is not list and sample.outline != first.outline]
    adding = [each for each in switches if isinstance(each.change[1], bool) and each.sizes.keys() - first.sizes.keys()]
    sizing = [
        each for each in switches if any(first.sizes.get(name, sizes) != sizes for name, sizes in each.sizes.items())
    ]
    for one, other in list(product(adding, sizing))[:_MOST_PAIRS]:
        if one is not other:
            with suppress(Exception):
                yield build(kind, changed(changed(fields, *one.change), *other.change), other.change)[0]


def _resized(kind, fields):
    """These expose the formulas that lost a field on the way, and hold only for the default sizes."""
    for pattern, factor in ((_WIDTHS, 2), (_SIZES, 2), (_SIZES, 3)):
        with suppress(Exception):
            yield build(kind, _scaled(fields, pattern, factor))[0]
