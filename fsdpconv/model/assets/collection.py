"""Everything that from_pretrained needs besides the weights."""

from contextlib import suppress

from fsdpconv import jsonfile
from fsdpconv.errors import DamagedError, SourceError
from fsdpconv.model.assets import processor, tokenizer
from fsdpconv.model.assets.code import data_files, remote_code
from fsdpconv.model.assets.file import Asset, Assets, copy_of
from fsdpconv.model.assets.other_library import library_files
from fsdpconv.model.assets.sentence_transformer import SETTINGS as ENCODER_SETTINGS
from fsdpconv.model.assets.sentence_transformer import own_code, sentence_transformer_files
from fsdpconv.model.config import Config, Library
from fsdpconv.model.folders import CONFIG, Folder, home_of
from fsdpconv.model.sentence_transformer import MODULES, SentenceTransformerFolder
from fsdpconv.notes import Notes

_GENERATE = "custom_generate/generate.py"
_NAMING_CODE = {name for name in (CONFIG, tokenizer.SETTINGS, *processor.SETTINGS) if name.endswith("config.json")}


def is_asset(name: str) -> bool:
    """Whether a loader opens a file of this name, and applies it to the weights beside it."""
    is_setting = name in (CONFIG, MODULES, *processor.SETTINGS) or ENCODER_SETTINGS.fullmatch(name) is not None
    return is_setting or tokenizer.is_tokenizer_file(name)


def config_file(config: Config, folders: list[Folder]) -> Asset:
    """Byte for byte as it was, unless it has been patched."""
    home = None if config.changes or config.is_embedded else home_of(config, folders)
    return copy_of(CONFIG, home) if home else Asset(jsonfile.render(config.fields), config.origin)


def collect(
    folders: list[Folder],
    config: Config | None,
    notes: Notes,
    chosen_tokenizer: Folder | None = None,
    encoder: SentenceTransformerFolder | None = None,
) -> Assets:
    """`folders` are nearest to the weights first, and the nearest that has a file provides it."""
    if chosen_tokenizer and tokenizer.tokenizer_home([chosen_tokenizer]) is None:
        raise SourceError(f"--tokenizer {chosen_tokenizer.label} holds no tokenizer.")
    everywhere = [chosen_tokenizer, *folders] if chosen_tokenizer else folders
    files = _of_another_library(config, folders)
    files |= tokenizer.tokenizer_files(everywhere, notes) | processor.processor_files(folders)
    if encoder:
        files |= sentence_transformer_files(encoder, folders)
    if config:
        files[CONFIG] = config_file(config, folders)
    settings = []
    for name in sorted(_NAMING_CODE & files.keys()):
        with suppress(DamagedError):  # A file that does not parse is reported with the others.
            if isinstance(contents := files[name].contents, bytes):
                settings.append(jsonfile.parse_object(contents, name))
    settings += [own_code(encoder)] if encoder else []
    if any(folder.has(_GENERATE) for folder in folders):  # It replaces generate(), and no config names it.
        settings.append({"auto_map": _GENERATE.replace("/", ".").replace(".py", ".generate")})
    code = remote_code(settings, everywhere, notes)
    for name in data_files(code) - files.keys():
        # A tokenizer's files all come from one folder.
        if not tokenizer.is_tokenizer_file(name) and (home := next((f for f in everywhere if f.has(name)), None)):
            files[name] = copy_of(name, home)
    return dict(sorted((files | code).items()))


def _of_another_library(config: Config | None, folders: list[Folder]) -> Assets:
    """From the config's own folder, and for what that lacks from the base model's."""
    files: Assets = {}
    if config and config.library is Library.OTHER:
        for folder in reversed(folders):
            if folder is home_of(config, folders) or not folder.beside_checkpoint:
                files |= library_files(folder)
    return {name: file for name, file in files.items() if not tokenizer.is_tokenizer_file(name)}
