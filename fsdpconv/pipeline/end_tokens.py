"""The tokens at which generation stops. Three files state them, and each reader goes by another.

`generate` stops at those of generation_config.json, vLLM also at the tokenizer's, and llama.cpp at the tokenizer's or
else at that of config.json. A run that has trained a new one has often changed only some of the files, or none.
"""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

from fsdpconv import jsonfile
from fsdpconv.codes import Code
from fsdpconv.errors import UsageError
from fsdpconv.job import Job
from fsdpconv.model.assets import tokenizer
from fsdpconv.model.assets.file import Assets
from fsdpconv.model.config import Config
from fsdpconv.model.set_config import parse_setting
from fsdpconv.model.training_args import TrainingArgs
from fsdpconv.text import some

_GENERATION, _FIELD = "generation_config.json", "eos_token_id"
_CAUSAL = ("ForCausalLM", "LMHeadModel")


class Gathered:
    """The files that have been gathered for the result, of which `parsed` has those that are JSON."""

    def __init__(self, files: Assets, parsed: dict[str, Any]) -> None:
        self.files, self._parsed = files, parsed

    def fields(self, name: str) -> dict[str, Any]:
        found = self._parsed.get(name)
        return found if isinstance(found, dict) else {}

    @property
    def _origin(self) -> str:
        return next(
            (self.files[name].origin for name in (tokenizer.SETTINGS, tokenizer.WHOLE) if name in self.files), ""
        )

    @cached_property
    def added_ids(self) -> dict[str, int]:
        return tokenizer.added_token_ids(self.fields, self._origin)

    def stops(self) -> Iterator[str]:
        """The end tokens that the files state."""
        ids = _listed(self.fields(_GENERATION).get(_FIELD))
        yield from filter(None, [tokenizer.end_token(self.fields)])
        yield from (token for token, number in self.added_ids.items() if number in ids)

    def token_of(self, ids: list[int]) -> str | None:
        """Only a special token can have been meant to end a text."""
        return next((token for token, number in self.added_ids.items() if number in ids), None)

    def id_of(self, token: str) -> int | None:
        if token in self.added_ids:
            return self.added_ids[token]
        lines = self.files["vocab.txt"].contents if "vocab.txt" in self.files else b""
        return tokenizer.token_ids(self.fields, lines if isinstance(lines, bytes) else b"", self._origin).get(token)


def with_end_tokens(
    gathered: Gathered, config: Config | None, arguments: TrainingArgs | None, job: Job
) -> tuple[Assets, Config | None]:
    """--eos-token replaces the stops. The run's own end token is put before those that there are."""
    files, is_given = dict(gathered.files), bool(job.options.eos_token)
    own, ids = _given(gathered, config, job) if is_given else _trained(gathered, config, arguments, job)
    if not ids:
        return files, config

    def state(name: str, field: str, value: object) -> None:
        if isinstance(contents := files[name].contents, bytes):
            changed = jsonfile.render(jsonfile.parse_object(contents, name) | {field: value})
            files[name] = files[name]._replace(contents=changed, differs_in="the end token")

    def stops(stated: object) -> int | list[int]:
        found = ids if is_given else list(dict.fromkeys([*ids, *_listed(stated)]))
        return found if len(found) > 1 or isinstance(stated, list) else found[0]

    def lacks(stated: object) -> bool:
        return _listed(stated) != ids if is_given else not set(ids) <= set(_listed(stated))

    if _GENERATION in files and lacks(stated := gathered.fields(_GENERATION).get(_FIELD)):
        state(_GENERATION, _FIELD, stops(stated))
    for name in (tokenizer.SETTINGS, tokenizer.SPECIAL_TOKENS):
        is_stated = name == tokenizer.SETTINGS or "eos_token" in gathered.fields(name)
        if own and name in files and is_stated and _token_in(gathered.fields(name)) != own:
            state(name, "eos_token", own)
    given_config = config
    for path in dict.fromkeys([config.text_path, ()]) if config else ():
        assert config is not None
        stated = config.section(path).get(_FIELD)
        is_read = path == config.text_path or stated is not None
        # Without a generation_config.json, these are the stops. With one, a single id only names the tokenizer's own.
        is_only_own = _GENERATION in files and not is_given and not isinstance(stated, list)
        is_only_own = is_only_own or config.class_name.endswith("Classification")  # BART's pools by it.
        if is_read and (stated != ids[0] if is_only_own else lacks(stated)) and (own or not is_only_own):
            config = config.with_field((*path, _FIELD), ids[0] if is_only_own else stops(stated), for_serving=True)

    changed = [name for name in files if files[name] is not gathered.files[name]]
    if changed := changed + ["config.json"] * (config is not given_config):
        shown = f"{own} ({some(map(str, ids))})" if own else f"token {some(map(str, ids))}"
        job.notes.tell(f"The model ends a text with {shown}, which is now stated in {some(changed, 4)}.")
    return files, config


def _given(gathered: Gathered, config: Config | None, job: Job) -> tuple[str, list[int]]:
    if tokenizer.SETTINGS not in gathered.files:
        raise UsageError("--eos-token needs a tokenizer with its tokenizer_config.json. Name one with --tokenizer.")
    ids, size = [], config.number("vocab_size") if config else None
    for token in dict.fromkeys(job.options.eos_token):
        number = gathered.id_of(token)
        if number is None or (size and number >= size):
            known = some([repr(each) for each, its_id in gathered.added_ids.items() if not size or its_id < size], 6)
            raise UsageError(
                f"--eos-token {token!r} is not a token of this model. Give its text as the vocabulary spells it"
                f"{f', such as {known}' if known else ''}."
            )
        ids.append(number)
    return job.options.eos_token[0], ids


def _trained(
    gathered: Gathered, config: Config | None, arguments: TrainingArgs | None, job: Job
) -> tuple[str | None, list[int]]:
    """The tokenizer's end token, and the ids to stop at with its own first. No ids where nothing shows a change."""
    current, home = tokenizer.end_token(gathered.fields), job.tokenizer_home
    base: Callable[[str], dict[str, Any]] = job.folders[-1].fields if job.base else lambda name: {}
    of_base = tokenizer.end_token(base)
    in_config = _listed(config.text.get(_FIELD)) if config else []

    if settings := [value for path, value in map(parse_setting, job.options.set_config) if path[-1] == _FIELD]:
        ids = _listed(settings[-1])
        return (current if current and gathered.id_of(current) in ids else gathered.token_of(ids[:1])), ids
    has_own_config = config is not None and config.beside_checkpoint
    if arguments and arguments.eos_token and not arguments.clones_a_model and (home or not has_own_config):
        if (number := gathered.id_of(arguments.eos_token)) is not None:
            return arguments.eos_token, [number]
        fault = f"the tokenizer of {home.label} lacks it" if home else "no tokenizer was found"
        message = f"The run's end token was {arguments.eos_token!r}, but {fault}."
        job.notes.report(Code.CHAT, message, "Name the trained one with --tokenizer.")
        return None, []

    # What the run's configs have that the base's do not. One that was not made from the base's has a class's defaults.
    stated = job.base_config.text if job.base_config else {}
    is_derived = (
        config is not None
        and has_own_config
        and config.text.get("bos_token_id") == stated.get("bos_token_id", config.text.get("bos_token_id"))
    )
    of_run, known = in_config if is_derived else [], _listed(stated.get(_FIELD))
    if not set(of_run) - set(known) and job.base and (is_derived or not has_own_config):
        of_run = _listed(gathered.fields(_GENERATION).get(_FIELD))
        known += _listed(base(_GENERATION).get(_FIELD))
    is_language_model = _generates_text(config)
    new = [each for each in of_run if is_language_model and each not in known and gathered.token_of([each])]

    if current and home and (home is job.tokenizer or home.beside_checkpoint):  # The trained tokenizer decides.
        is_changed = of_base not in (None, current) and _GENERATION in gathered.files
        is_as_published = current == of_base and not has_own_config and not new
        number = gathered.id_of(current) if (is_language_model or is_changed) and not is_as_published else None
        is_in_range = number is not None and number < ((config and config.number("vocab_size")) or number + 1)
        return current, [
            number,
            *(each for each in new if each != number),
        ] if number is not None and is_in_range else []
    # A new id behind the usual one is only a further stop.
    return (gathered.token_of(new[:1]) if new[:1] == of_run[:1] else None), new


def _generates_text(config: Config | None) -> bool:
    """Other models may use the end token's id for something else: CLIP for pooling, a speech model for its codes."""
    if config is None:
        return True
    is_multimodal = bool(config.text_path) or "vision_config" in config.fields
    return config.class_name.endswith(_CAUSAL) or (
        is_multimodal and config.class_name.endswith("ForConditionalGeneration")
    )


def _token_in(fields: dict[str, Any]) -> object:
    token = fields.get("eos_token")
    return token.get("content") if isinstance(token, dict) else token


def _listed(ids: object) -> list[int]:
    return [each for each in (ids if isinstance(ids, list) else [ids]) if type(each) is int]
