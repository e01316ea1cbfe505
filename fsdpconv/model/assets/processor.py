"""The settings for generation, images and sound, and the folders that processors keep beside them."""

import re

from fsdpconv import jsonfile
from fsdpconv.model.assets import tokenizer
from fsdpconv.model.assets.file import Asset, Assets, copy_of
from fsdpconv.model.folders import Folder

_PROCESSOR = "processor_config.json"
_VOICES = "spk_dict.pt"  # Qwen2.5-Omni does not load without it.
# Each file of its own, and the keys under which newer releases nest the same settings in the processor's.
_NESTED = {
    "preprocessor_config.json": ("image_processor", "feature_extractor"),
    "video_preprocessor_config.json": ("video_processor",),
    "audio_tokenizer_config.json": ("audio_tokenizer",),
}
SETTINGS = ("generation_config.json", _PROCESSOR, *_NESTED, "alphabet.json", "speaker_embeddings_path.json", _VOICES)
# Each with the file that has a loader look there, and what it opens.
_SUBFOLDERS = {
    "custom_generate": ("custom_generate/generate.py", r"requirements\.txt"),
    "language_model": ("alphabet.json", r"attrs\.json|unigrams\.txt|[^/]*\.(arpa|bin|binary)"),
    "speaker_embeddings": ("speaker_embeddings_path.json", r".*\.npy"),
}
_OF_RAG = ("question_encoder_tokenizer", "generator_tokenizer")


def processor_files(folders: list[Folder]) -> Assets:
    homes = {name: home for name in SETTINGS if (home := next((each for each in folders if name in each.names), None))}
    files = {name: copy_of(name, home) for name, home in homes.items()}
    if _PROCESSOR in homes:
        files |= _with_nearest_settings(homes, folders)
    for folder in reversed(folders):
        for subfolder in folder.subfolders:
            if names := _opened_in(subfolder, folder):
                files = {name: file for name, file in files.items() if not name.startswith(f"{subfolder}/")}
                files |= {name: copy_of(name, folder) for name in names}
    return files


def _opened_in(subfolder: str, folder: Folder) -> list[str]:
    """What a loader opens in one of a folder's subfolders."""
    if subfolder in _SUBFOLDERS:
        owner, pattern = _SUBFOLDERS[subfolder]
        names = folder.files_under(subfolder) if folder.has(owner) else []
        return [name for name in names if re.fullmatch(pattern, name.partition("/")[2])]
    # A processor may have a second tokenizer, and RAG has two.
    has_processor = any(name in folder.names for name in (_PROCESSOR, *_NESTED)) or subfolder in _OF_RAG
    if subfolder.endswith("_tokenizer") and has_processor and folder.has(f"{subfolder}/{tokenizer.SETTINGS}"):
        inner = Folder(folder.place / subfolder, folder.label, folder.beside_checkpoint)
        return [f"{subfolder}/{name}" for name in tokenizer.own_files(inner, [])]
    return []


def _with_nearest_settings(homes: dict[str, Folder], folders: list[Folder]) -> Assets:
    """transformers prefers what is nested, which must not be the base model's where the run saved its own."""
    home = homes[_PROCESSOR]
    fields = home.read_json(_PROCESSOR)
    stale = {
        key
        for name, keys in _NESTED.items()
        if name in homes and folders.index(homes[name]) < folders.index(home)
        for key in keys
    }
    if not stale & fields.keys():
        return {}
    kept = {key: value for key, value in fields.items() if key not in stale}
    return {_PROCESSOR: Asset(jsonfile.render(kept), home.label)}
