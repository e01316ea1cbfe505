"""From the published names to those of the model's state dict."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import NamedTuple

from fsdpconv.matching.forms import Form, Forms
from fsdpconv.matching.keys import map_keys
from fsdpconv.names.naming import PUBLISHED, Naming
from fsdpconv.pipeline.results import Result
from fsdpconv.pipeline.ties import tied_groups, with_tied_names
from fsdpconv.tensors.stored import storage_key
from fsdpconv.weights import Weights


class InMemory(NamedTuple):
    weights: Weights
    """A tied tensor is there under every name."""
    naming: Naming
    """From the result's names to these."""
    first_names: dict[str, str]
    """For each name of a tied tensor, the one that `named_parameters` gives."""


def in_memory(result: Result, choose: Callable[[Forms], Form] = lambda forms: forms.memory) -> InMemory:
    """With `choose`, each tensor has that one of its forms. Where no class is known, the names stay as they are."""
    groups, match = tied_groups(result, result.resolved), result.resolved.match
    weights, naming = with_tied_names(result, groups), PUBLISHED
    if match and result.resolved.naming is PUBLISHED:
        keys = map_keys(weights.tensors, match.keys.known_keys, "", saved_by_transformers=True)
        forms = keys.known_keys.forms
        # A square matrix does not show by its shape whether it was published transposed.
        used = {number: match.published_forms.get(number, forms[number].published) for number in keys.used}
        naming = replace(keys, used=used).naming(dict(enumerate(map(choose, forms))), modernise=True)
    translation = naming.to_published(weights.tensors)
    order = [*(match.architecture.parameters if match else ()), *translation.tensors]
    tensors = {name: translation.tensors[name] for name in order if name in translation.tensors}

    shared: dict[str, Hashable] = {name: storage_key(tensor) for name, tensor in tensors.items()}
    made = translation.by_source(weights.tensors)
    for kept, aliases in groups.items():
        shared |= {name: kept for each in (kept, *aliases) if len(made.get(each, ())) == 1 for name in made[each]}
    names = defaultdict(list)
    for name, key in shared.items():
        names[key].append(name)
    first_names = {name: each[0] for each in names.values() if each[1:] for name in each}
    return InMemory(weights.remade(tensors, translation.sources), naming, first_names)
