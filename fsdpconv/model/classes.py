"""The model classes that the installed transformers has for a model type."""

import importlib
from contextlib import suppress


def classes_of(model_type: str) -> list[str]:
    """Those of the Auto classes, and then any others that its module exports."""
    import transformers
    from transformers.models.auto import configuration_auto, modeling_auto

    if model_type not in transformers.CONFIG_MAPPING:
        return []
    names: list[str] = []
    for table in sorted(name for name in vars(modeling_auto) if name.startswith("MODEL_") and name.endswith("_NAMES")):
        found = getattr(modeling_auto, table).get(model_type, ())
        names += [found] if isinstance(found, str) else found
    with suppress(ImportError):
        module = importlib.import_module(
            f"transformers.models.{configuration_auto.model_type_to_module_name(model_type)}"
        )
        names += sorted(name for name in module.__all__ if "Model" in name or "For" in name)
    return [name for name in dict.fromkeys(names) if "PreTrainedModel" not in name and _is_for(name, model_type)]


def _is_for(name: str, model_type: str) -> bool:
    import transformers

    try:
        kind = getattr(transformers, name)
        return issubclass(kind, transformers.PreTrainedModel) and kind.config_class.model_type == model_type
    except Exception:  # It needs a package that is not installed, or is no model at all.
        return False
