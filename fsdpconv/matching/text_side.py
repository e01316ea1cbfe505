"""Where a multimodal model holds its language model, which can also be opened and trained in a class of its own."""

from typing import NamedTuple

from fsdpconv.matching.architecture import Architecture
from fsdpconv.matching.keys import KeyMapping, KnownKeys, map_published_keys
from fsdpconv.matching.match import Hints, Match
from fsdpconv.matching.matcher import Matcher
from fsdpconv.model.config import Config
from fsdpconv.names.naming import Naming
from fsdpconv.names.rules import Rule, Table, rule
from fsdpconv.tensors.lazy import Tensors

_STAMP, _TIE = "transformers_version", "tie_word_embeddings"


class TextSide(NamedTuple):
    alone: Architecture
    whole: Architecture
    rules: list[Rule]
    """From the names in memory of the class alone to those of the whole."""

    def of_whole(self, published: Tensors) -> Tensors:
        """The language model's part of a whole model's weights, named as its own class has them in memory."""
        in_memory = to_memory(map_published_keys(published, KnownKeys(self.whole))).to_published(published).tensors
        inner = Table([each.inverse() for each in self.rules]).translate(in_memory)
        outside = set(inner.unmatched)
        return {name: tensor for name, tensor in inner.tensors.items() if name not in outside}


def to_memory(keys: KeyMapping) -> Naming:
    return keys.naming({number: each.memory for number, each in enumerate(keys.known_keys.forms)}, modernise=True)


def find_text_side(match: Match, base: Matcher | None) -> TextSide | None:
    """If the match is of the language model alone, and `base` has the config and the weights of a whole model."""
    if base is None or not base.base or not base.config.text_path or match.config.text_path:
        return None
    alone = match.architecture
    if match.config.model_type != base.config.text.get("model_type") or not (alone.embedding and alone.head):
        return None
    found = base.match(base.base, Hints(saved_by_transformers=True))
    whole = found.architecture if found else None
    if whole is None or not (whole.embedding and whole.head):
        return None
    # The module that holds the embedding is the bare language model, in both classes.
    head, whole_head = (f"{each.removesuffix('.weight')}.*" for each in (alone.head, whole.head))
    body, whole_body = (f"{each.rsplit('.', 2)[0]}.*" for each in (alone.embedding, whole.embedding))
    return TextSide(alone, whole, [rule(head, whole_head), rule(body, whole_body)])


def whole_config(side: TextSide, given: Config, base: Config) -> Config:
    """The multimodal model's config, with what the run has set for its language model."""
    config = given
    if not given.text_path:
        own = {name: value for name, value in given.fields.items() if name not in ("architectures", _STAMP)}
        config = base.with_field(base.text_path, own).with_field((_STAMP,), given.fields.get(_STAMP))
    is_tied = side.alone.head in side.alone.ties
    if is_tied != (side.whole.head in side.whole.ties):
        config = config.with_field((_TIE,), is_tied).with_field((*config.text_path, _TIE), is_tied)
    return config.with_field(("architectures",), base.architectures or [side.whole.name])
