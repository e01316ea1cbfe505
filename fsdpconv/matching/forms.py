"""The forms in which one tensor of a class is met: as in memory, as published, and those in between."""

from collections.abc import Iterator
from typing import NamedTuple

from fsdpconv.matching.architecture import Architecture
from fsdpconv.names.ops import Join, Op, undone
from fsdpconv.names.rules import Rule

# CLIP and SigLIP towers lost this level in memory. save_pretrained omits it, but transformers 4 and vLLM need it.
TOWER_LEVELS = ("vision_model", "text_model")
_FUSED_EXPERTS = ".experts.gate_up_proj"


class Form(NamedTuple):
    names: tuple[str, ...]
    to_memory: tuple[Op, ...] = ()

    def rule_to(self, other: "Form") -> Rule:
        is_laid_out_alike = repr(self.to_memory) == repr(other.to_memory)
        return Rule(self.names, other.names, () if is_laid_out_alike else self.to_memory + undone(other.to_memory))


class Forms(NamedTuple):
    memory: Form
    published: Form
    others: tuple[Form, ...]


def forms_of(architecture: Architecture) -> list[Forms]:
    """For each tensor that has more than one. Any other is published as it is in memory."""
    published = {rule.before: Form(rule.after, undone(rule.ops)) for rule in architecture.rules}
    variants = {rule.before: Form(rule.after, undone(rule.ops)) for rule in architecture.variants}
    found = []
    for names in dict.fromkeys([*published, *variants]):
        memory = Form(names)
        usual = published.get(names, memory)
        others = [variants[names]] if names in variants else []
        others += _between(memory, usual, architecture.scopes)
        distinct = {repr(form): form for form in others if repr(form) not in (repr(memory), repr(usual))}
        found.append(Forms(memory, usual, tuple(distinct.values())))
    return found


def lacks_a_level(form: Form, published: Form) -> bool:
    return any(
        published.names[0].split(".").count(level) > form.names[0].split(".").count(level) for level in TOWER_LEVELS
    )


def _between(memory: Form, published: Form, scopes: dict[str, str]) -> Iterator[Form]:
    first = memory.names[0]
    forms = [published]
    # transformers 4.52 to 4.57 had the sub-models where 5 has them, and the published names within each.
    for prefix, published_prefix in scopes.items():
        if first.startswith(f"{prefix}.") and published.names[0].startswith(f"{published_prefix}."):
            forms.append(
                published._replace(names=tuple(prefix + name[len(published_prefix) :] for name in published.names))
            )
    yield from forms
    for level in TOWER_LEVELS:
        if published.names[0].split(".").count(level) > first.split(".").count(level):
            yield from (form._replace(names=tuple(_without(level, name) for name in form.names)) for form in forms)
    # VeOmni and others keep a stack for each projection.
    if first.endswith(_FUSED_EXPERTS):
        yield Form(tuple(first.replace("gate_up_proj", name) for name in ("gate_proj", "up_proj")), (Join(1),))


def _without(level: str, name: str) -> str:
    before, _, after = f".{name}".rpartition(f".{level}.")
    return f"{before}.{after}".removeprefix(".")
