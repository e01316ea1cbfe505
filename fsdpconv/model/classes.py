"""The model classes that the installed transformers has for a model type."""

import importlib
from contextlib import suppress
from typing import Any

# PEFT's tasks, by the endings of the classes that they are for.
_TASKS = {
    "ForCausalLM": "CAUSAL_LM",
    "LMHeadModel": "CAUSAL_LM",
    "ForSequenceClassification": "SEQ_CLS",
    "ForTokenClassification": "TOKEN_CLS",
    "ForQuestionAnswering": "QUESTION_ANS",
    "Model": "FEATURE_EXTRACTION",
}


def task_of(name: str) -> str | None:
    return next((task for ending, task in _TASKS.items() if name.endswith(ending)), None)


def classes_of(model_type: str) -> list[str]:
    """Those of the Auto classes, and then any others that its module exports."""
    import transformers
    from transformers.models.auto import configuration_auto

    if model_type not in transformers.CONFIG_MAPPING:
        return []
    names = _auto_classes(model_type)
    with suppress(ImportError):
        module = importlib.import_module(
            f"transformers.models.{configuration_auto.model_type_to_module_name(model_type)}"
        )
        names += sorted(name for name in module.__all__ if "Model" in name or "For" in name)
    types = {name: _type_of(name) for name in names if "PreTrainedModel" not in name}
    own = [name for name in types if types[name] == model_type]
    # Some types have a config and published names of their own, and borrow another's classes: EXAONE has Llama's.
    return own or [name for name in dict.fromkeys(_auto_classes(model_type)) if types.get(name)]


def find_class_name(name: str) -> str | None:
    """A model that was first published with code of its own may be spelled otherwise, as PhiMoE is Phimoe."""
    return next((each for each in similar_class_names(name) if _type_of(each) is not None), None)


def similar_class_names(name: str) -> list[str]:
    """Those that transformers exports."""
    import transformers

    plain = name.replace("_", "").lower()
    exported: list[str] = transformers.__all__  # dir() would take seconds.
    return [name] if name in exported else [each for each in exported if each.replace("_", "").lower() == plain]


def config_class_for(kind: Any, model_type: object) -> Any:
    import transformers

    is_borrowed = model_type != kind.config_class.model_type and kind.__name__ in classes_of(str(model_type))
    return transformers.CONFIG_MAPPING[model_type] if is_borrowed else kind.config_class


def _auto_classes(model_type: str) -> list[str]:
    from transformers.models.auto import modeling_auto

    names: list[str] = []
    for table in sorted(name for name in vars(modeling_auto) if name.startswith("MODEL_") and name.endswith("_NAMES")):
        found = getattr(modeling_auto, table).get(model_type, ())
        names += [found] if isinstance(found, str) else found
    return names


def _type_of(name: str) -> str | None:
    import transformers

    try:
        kind = getattr(transformers, name)
        return str(kind.config_class.model_type) if issubclass(kind, transformers.PreTrainedModel) else None
    except Exception:  # It needs a package that is not installed, or is no model at all.
        return None
