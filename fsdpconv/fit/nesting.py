"""Puts one architecture inside another, as LLaVA holds whichever language model its config names."""

from dataclasses import replace

from fsdpconv.fit.architecture import Architecture
from fsdpconv.names.rules import Rule, Table


def with_submodel(outer: Architecture, prefix: str, published_prefix: str, inner: Architecture) -> Architecture:
    """`outer` has no tensors under `prefix` yet."""
    parameters = dict(outer.parameters)
    for name, parameter in inner.parameters.items():
        needed_with = parameter.needed_with and f"{prefix}.{parameter.needed_with}"
        parameters[f"{prefix}.{name}"] = parameter._replace(needed_with=needed_with)
    rules = list(inner.rules)
    if prefix != published_prefix:
        table = Table(inner.rules)
        rules += [Rule((name,), (name,)) for name in inner.parameters if not table.rules_for([name])]
    inner_embedding = inner.embedding and f"{prefix}.{inner.embedding}"
    holds_embedding = outer.embedding is not None and outer.embedding.startswith(f"{prefix}.")

    def own_name(name: str) -> str | None:
        """The outer class knows the embedding by the name that its usual sub-model gives it."""
        return inner_embedding if holds_embedding and name == outer.embedding else name

    ties = {f"{prefix}.{alias}": f"{prefix}.{kept}" for alias, kept in inner.ties.items()}
    for alias, kept in outer.ties.items():
        if not alias.startswith(f"{prefix}.") and own_name(kept) in parameters:
            ties[alias] = str(own_name(kept))
    return replace(
        outer,
        parameters=parameters,
        rules=[*outer.rules, *(rule.within(prefix, published_prefix) for rule in rules)],
        variants=[*outer.variants, *(rule.within(prefix, published_prefix) for rule in inner.variants)],
        ties=ties,
        can_untie=outer.can_untie and inner.can_untie,
        embedding=inner_embedding if holds_embedding else outer.embedding,
        ignored=[*outer.ignored, *inner.ignored],
        has_transposed_experts=outer.has_transposed_experts or inner.has_transposed_experts,
        unpublishable=[*outer.unpublishable, *(f"{prefix}.{name}" for name in inner.unpublishable)],
    )
