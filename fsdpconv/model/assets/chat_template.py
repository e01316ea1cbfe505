"""The chat template, which readers look for in four places and in different orders.

A tokenizer takes chat_template.jinja, or else the one in tokenizer_config.json. A processor takes the one in
processor_config.json, or else chat_template.json, or else the .jinja file. Older releases of llama.cpp prefer the one
in tokenizer_config.json.
"""

import json
import re
from contextlib import suppress

from fsdpconv import jsonfile, limits
from fsdpconv.errors import DamagedError, SourceError
from fsdpconv.model.assets.file import Asset, Assets, copy_of
from fsdpconv.model.folders import TOKENIZER_SETTINGS, Folder
from fsdpconv.storage.base import Place

TEMPLATE, _OF_A_PROCESSOR = "chat_template.jinja", "chat_template.json"
TEMPLATE_FOLDER = "additional_chat_templates"
_FIELD = "chat_template"
_LONGEST = 4 << 20

Templates = dict[str, str]
"""By name. The usual one is `default`."""


def is_template_file(name: str) -> bool:
    return name in (TEMPLATE, _OF_A_PROCESSOR) or (name.startswith(f"{TEMPLATE_FOLDER}/") and name.endswith(".jinja"))


def chat_templates(folders: list[Folder], home: Folder | None) -> Assets:
    """The nearest template is the one that the model was trained with, whichever folder the tokenizer is from."""
    for position, folder in enumerate(folders):
        if names := _template_files(folder):
            return {name: copy_of(name, folder) for name in names}
        if inline := folder.fields(TOKENIZER_SETTINGS).get(_FIELD):
            # A tokenizer reads it where it is. A processor needs a file, and had one if a further folder has.
            is_enough = folder is home and not any(map(_template_files, folders[position + 1 :]))
            return {} if is_enough else as_files(_named(inline), folder.label)
    return {}


def templates_in(folder: Folder) -> Templates:
    files = {name: copy_of(name, folder) for name in _template_files(folder)}
    return _in_files(files) or _named(folder.fields(TOKENIZER_SETTINGS).get(_FIELD))


def gathered_templates(files: Assets) -> Templates:
    settings = files[TOKENIZER_SETTINGS].contents if TOKENIZER_SETTINGS in files else None
    inline = jsonfile.parse_object(settings, TOKENIZER_SETTINGS).get(_FIELD) if isinstance(settings, bytes) else None
    return _in_files(files) or _named(inline)


def read_template(place: Place) -> Templates:
    """From a Jinja file, or from a JSON file that holds it as tokenizer_config.json does."""
    import jinja2

    if not place.is_file():
        raise SourceError(f"--chat-template {place} is not a file. Name the .jinja file, or a folder with --tokenizer.")
    file = place.open()
    file.refuse_lfs_pointer()
    limits.enforce(file.size, _LONGEST, "the size of a chat template", place)
    data = file.read(0, file.size)
    try:
        is_json = place.name.endswith(".json")
        templates = _named(jsonfile.parse_object(data, place).get(_FIELD) if is_json else _text(data))
        for text in templates.values():  # transformers adds the tag `generation`, which for Jinja may be any block.
            plain = re.sub(r"({%[-+]?\s*(?:end)?)generation\b", r"\1with", text)
            jinja2.Environment(extensions=["jinja2.ext.loopcontrols"]).parse(plain)
    except (UnicodeError, jinja2.TemplateSyntaxError, RecursionError) as error:
        raise DamagedError(f"{place} is not a Jinja template in UTF-8: {error}") from error
    if not any(text.strip() for text in templates.values()):
        raise DamagedError(f"{place} holds no chat template.")
    return templates


def as_files(templates: Templates, origin: str) -> Assets:
    paths = {name: TEMPLATE if name == "default" else f"{TEMPLATE_FOLDER}/{name}.jinja" for name in templates}
    return {paths[name]: Asset(text.encode(errors="replace"), origin) for name, text in templates.items()}


def with_one_template(files: Assets) -> Assets:
    """Makes the templates inside the settings those of the template files, where that is how the model was trained."""
    templates = _in_files(files)
    if not templates:
        return files
    origin = next(file.origin for name, file in files.items() if is_template_file(name))
    named = [{"name": name, "template": text} for name, text in templates.items()]
    inline = templates["default"] if list(templates) == ["default"] else named
    for name in (TOKENIZER_SETTINGS, "processor_config.json"):
        file = files.get(name)
        if file is None or not isinstance(file.contents, bytes):
            continue
        # Within one folder, a processor and its tokenizer may each have their own.
        is_overruled = file.origin != origin or (name == TOKENIZER_SETTINGS and TEMPLATE in files)
        fields = jsonfile.parse_object(file.contents, name)
        is_unseen = name == TOKENIZER_SETTINGS and TEMPLATE not in files
        if is_overruled and (_FIELD in fields or is_unseen) and _named(fields.get(_FIELD)) != templates:
            changed = jsonfile.render(
                fields | {_FIELD: inline if name == TOKENIZER_SETTINGS else templates.get("default")}
            )
            files = files | {name: file._replace(contents=changed, differs_in="the chat template")}
    return files


def _template_files(folder: Folder) -> list[str]:
    further = folder.files_under(TEMPLATE_FOLDER) if TEMPLATE_FOLDER in folder.subfolders else []
    return [name for name in (*folder.names, *further) if is_template_file(name)]


def _in_files(files: Assets) -> Templates:
    templates: Templates = {}
    for name in sorted(filter(is_template_file, files), key=lambda name: name != _OF_A_PROCESSOR):
        if isinstance(contents := files[name].contents, bytes):
            with suppress(UnicodeError, DamagedError):
                if name == _OF_A_PROCESSOR:
                    templates |= _named(jsonfile.parse_object(contents, name).get(_FIELD))
                else:
                    key = "default" if name == TEMPLATE else name.rpartition("/")[2].removesuffix(".jinja")
                    templates[key] = _text(contents)
    return templates


def _text(data: bytes) -> str:
    """As a file that is opened for text gives it, whichever line ends it has."""
    return re.sub(r"\r\n?", "\n", data.decode(json.detect_encoding(data)))


def _named(inline: object) -> Templates:
    """A settings file holds one template, or a list of named ones."""
    entries = inline if isinstance(inline, list) else [{"name": "default", "template": inline}]
    pairs = ((entry.get("name"), entry.get("template")) for entry in entries if isinstance(entry, dict))
    return {
        name: text
        for name, text in pairs
        if isinstance(text, str) and isinstance(name, str) and re.fullmatch(r"[\w-]+", name)
    }
