"""The settings for generation, images and sound, and the folders that processors keep beside them."""

from fsdpconv import jsonfile
from fsdpconv.companions.file import Companion, Companions, copy_of
from fsdpconv.model.side_files import Folder

_PROCESSOR = "processor_config.json"
# Each file of its own, and the keys under which newer releases nest the same settings in the processor's.
_NESTED = {
    "preprocessor_config.json": ("image_processor", "feature_extractor"),
    "video_preprocessor_config.json": ("video_processor",),
    "audio_tokenizer_config.json": ("audio_tokenizer",),
}
SETTINGS = ("generation_config.json", _PROCESSOR, *_NESTED, "alphabet.json", "speaker_embeddings_path.json")


def processor_files(folders: list[Folder]) -> Companions:
    homes = {name: home for name in SETTINGS if (home := next((each for each in folders if name in each.names), None))}
    files = {name: copy_of(name, home) for name, home in homes.items()}
    if _PROCESSOR in homes:
        files |= _with_nearest_settings(homes, folders)
    for folder in reversed(folders):
        for subfolder in folder.subfolders:
            if _is_needed(subfolder, folder):
                files = {name: file for name, file in files.items() if not name.startswith(f"{subfolder}/")}
                files |= {name: copy_of(name, folder) for name in folder.files_under(subfolder)}
    return files


def _is_needed(subfolder: str, folder: Folder) -> bool:
    """A second tokenizer, a replacement for generate(), a speech model's language model, or Bark's voices."""
    owners = {"language_model": "alphabet.json", "speaker_embeddings": "speaker_embeddings_path.json"}
    return subfolder.endswith("_tokenizer") or subfolder == "custom_generate" or owners.get(subfolder) in folder.names


def _with_nearest_settings(homes: dict[str, Folder], folders: list[Folder]) -> Companions:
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
    return {_PROCESSOR: Companion(jsonfile.render(kept), home.label)}
