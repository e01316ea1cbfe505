"""Finds the values for which an entry's facts are right, by giving many configs to both them and transformers.

Each kind of value is tried alone, and then in random combinations. Wherever transformers rejects a config or builds
something else than the facts say, a kind of value that has led to this is struck out.
"""

import random

from transformers.initialization import no_init_weights

from fsdpconv.errors import Error
from fsdpconv.matching import observation
from fsdpconv.matching.expansion import describe
from fsdpconv.matching.tried import ABSENT, exactly, kind_of, was_tried
from fsdpconv.model.config import Config
from fsdpconv.model.meta import build_model
from scripts.model_table import samples
from scripts.model_table.values import DEPTH, UNSET, candidates

_CLEAN_COMBINATIONS = 200
_ALONE = 5
"""How many values of a kind are tried alone. The combinations draw from all."""


def tried_values(entry, usual):
    """The entry's `tried`. None if its facts are not right even for the `usual` config."""
    trial = _Trial(entry, samples.with_few_layers(usual, 2))
    if not all(trial.is_admitted({}) and trial.agrees({}, name) for name in entry["classes"]):
        return None
    trial.try_each_alone()
    clean = 0
    while clean < _CLEAN_COMBINATIONS:
        clean = clean + 1 if trial.try_a_combination() else 0
    return with_default_depths(entry | {"tried": trial.tried()}, usual)


def with_default_depths(entry, usual):
    """The entry's `tried`, which also admits a config that leaves its number of layers to the default.

    So deep a model is slow to build, so this is tried once, and in no combination.
    """
    tried, trial = entry["tried"], _Trial(dict(entry), samples.with_few_layers(usual, 2))
    for dotted, fields in tried.items():
        for name, kinds in fields.items():
            is_untried = DEPTH.fullmatch(name) and "count" in kinds and ABSENT not in kinds
            if is_untried and trial.is_right_without((tuple(filter(None, dotted.split("."))), name)):
                kinds.insert(0, ABSENT)
    return tried


class _Trial:
    """Changes to the usual config are given as {(section's path, field): (kind, value)}."""

    def __init__(self, entry, usual):
        self._entry, self._usual = entry, usual
        self._random = random.Random(0)
        self._classes = list(entry["classes"])
        self._sections = dict(samples.sections(usual))
        self._kinds = {
            (path, name): kinds
            for path, section in self._sections.items()
            for name, kinds in candidates(section, entry["sections"][".".join(path)]["aliases"]).items()
        }
        del self._kinds[(), "model_type"][ABSENT]
        self._entry["tried"] = self.tried()

    def tried(self):
        found = {".".join(path): {} for path in self._sections}
        for (path, name), kinds in self._kinds.items():
            found[".".join(path)][name] = list(kinds)
        return found

    def _strike(self, field, kind):
        path, name = field
        del self._kinds[field][kind]
        usual = self._sections[path].get(name, UNSET)
        if usual is not UNSET and kind_of(usual) not in self._kinds[field]:
            self._kinds[field][exactly(usual)] = [usual]
        self._entry["tried"] = self.tried()

    def _config(self, changes, path=()):
        section = dict(self._sections[path])
        for name in section:
            if (*path, name) in self._sections:
                section[name] = self._config(changes, (*path, name))
        own = {name: value for (where, name), (_, value) in changes.items() if where == path}
        aliases = self._entry["sections"][".".join(path)]["aliases"]
        replaced = {aliases[name]: UNSET for name, value in own.items() if name in aliases and value is not UNSET}
        section |= own | replaced
        section = {name: value for name, value in section.items() if value is not UNSET}
        for name, value in section.items():
            if name.endswith("layer_types") and value and (depth := section.get("num_hidden_layers")):
                section[name] = [value[layer % len(value)] for layer in range(depth)]
        return section

    def is_admitted(self, changes):
        """Whether the table would answer."""
        fields = self._config(changes)
        return was_tried(self._entry, fields) and describe(self._entry, self._classes[0], fields) is not None

    def agrees(self, changes, name):
        """Whether transformers builds just what the facts say, if they say anything."""
        fields = self._config(changes)
        described = describe(self._entry, name, fields)
        if described is None:
            return True
        try:
            with no_init_weights():
                model = build_model(name, Config(fields, fields, "", False), None, trust_remote_code=False)
            model.tie_weights()
        except Error:
            return False
        state = observation.state_of(model)
        built = observation.parameters_of(model, state), observation.ties_of(model, state)
        return built == (described.parameters, described.ties)

    def is_right_without(self, field):
        self._kinds[field][ABSENT] = [UNSET]
        self._entry["tried"] = self.tried()
        changes = {field: (ABSENT, UNSET)}
        return self.is_admitted(changes) and self.agrees(changes, self._classes[0])

    def try_each_alone(self):
        for field, kinds in self._kinds.items():
            for kind, values in list(kinds.items()):
                admitted = [value for value in values if self.is_admitted({field: (kind, value)})]
                usual = self._sections[field[0]].get(field[1], UNSET)
                others = [value for value in admitted if repr(value) != repr(usual)]
                chosen = self._random.sample(others, min(len(others), _ALONE))
                if not admitted or not all(self.agrees({field: (kind, value)}, self._classes[0]) for value in chosen):
                    self._strike(field, kind)

    def try_a_combination(self):
        """False if it has led to striking something out."""
        changes = {}
        for field in self._random.sample(list(self._kinds), len(self._kinds)):
            if not (kinds := self._kinds[field]):
                continue
            # Half of the sizes get a new number: the other kinds, such as 1 or absence, show less.
            kind = "count" if "count" in kinds and self._random.random() < 0.5 else self._random.choice(list(kinds))
            more = changes | {field: (kind, self._random.choice(kinds[kind]))}
            # Asking is slow, and only sizes decide the answer.
            is_size = "count" in kinds
            changes = more if not is_size or self.is_admitted(more) else changes
        name = self._random.choice(self._classes)
        if not self.is_admitted(changes) or self.agrees(changes, name):
            return True
        culprits = self._fewest(changes, name)
        # Sizes differ in every published config, so they are the last to be given up.
        field = min(culprits, key=lambda field: (culprits[field][0] == "count", culprits[field][0] == ABSENT))
        combination = ", ".join(f"{key[1]}={kind}" for key, (kind, _) in culprits.items())
        print(f"{name}: struck out {field[1]}, after {combination}", flush=True)
        self._strike(field, culprits[field][0])
        return False

    def _fewest(self, changes, name):
        """Leaves out the changes that the disagreement does not need, many at a time and then fewer."""
        for step in (16, 4, 1, 1):
            fields = list(changes)
            for first in range(0, len(fields), step):
                rest = {field: change for field, change in changes.items() if field not in fields[first : first + step]}
                if self.is_admitted(rest) and not self.agrees(rest, name):
                    changes = rest
        return changes
