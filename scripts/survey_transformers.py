"""Rebuild fsdpconv/model/transformers5.json from two installed transformers releases.

    python scripts/survey_transformers.py dump old.json     # with transformers 4.57.6
    python scripts/survey_transformers.py dump new.json     # with the tested transformers 5
    python scripts/survey_transformers.py compare old.json new.json

`dump` builds every architecture from its default config on the meta device.
"""

import json
import os
import sys
import warnings
from pathlib import Path

TABLE = Path(__file__).parents[1] / "fsdpconv" / "model" / "transformers5.json"


def build(model_type):
    import torch
    import transformers
    from transformers.models.auto import modeling_auto as auto

    config = transformers.AutoConfig.for_model(model_type)
    for table in ("IMAGE_TEXT_TO_TEXT", "SEQ_TO_SEQ_CAUSAL_LM", "MASKED_LM", "CAUSAL_LM"):
        if name := getattr(auto, f"MODEL_FOR_{table}_MAPPING_NAMES").get(model_type):
            break
    name = name or auto.MODEL_MAPPING_NAMES[model_type]
    with torch.device("meta"):
        return getattr(transformers, name if isinstance(name, str) else name[0])(config)


def renamed_types():
    """Model types that transformers 5 names in its conversion table, directly or by class."""
    import transformers
    from transformers.conversion_mapping import _build_checkpoint_conversion_mapping

    for key in _build_checkpoint_conversion_mapping():
        if key in transformers.CONFIG_MAPPING:
            yield key
        elif config := getattr(getattr(transformers, key, None), "config_class", None):
            yield config.model_type


def dump(path):
    os.environ["HF_HUB_OFFLINE"] = "1"
    warnings.simplefilter("ignore")
    import transformers

    transformers.logging.set_verbosity_error()
    modern = transformers.__version__ >= "5"
    renamed, models = set(renamed_types() if modern else ()), {}
    for model_type in transformers.CONFIG_MAPPING.keys():  # noqa: SIM118 - a lazy mapping
        try:
            model = build(model_type)
            models[model_type] = {
                "config": json.loads(model.config.to_json_string()),
                "tied": bool(getattr(model.config, "tie_word_embeddings", False)),
                "parameters": [[n, list(p.shape)] for n, p in model.named_parameters(remove_duplicate=False)],
            }
            if modern:
                from transformers.core_model_loading import revert_weight_conversion

                state = model.state_dict()
                if set(revert_weight_conversion(model, dict(state))) != set(state):
                    renamed.add(model_type)
        except Exception as error:  # Many default configs are incomplete or need other packages.
            print(f"skipped {model_type}: {type(error).__name__}")
    Path(path).write_text(
        json.dumps({"release": transformers.__version__, "renamed": sorted(renamed), "models": models})
    )


def compare(old_path, new_path):
    old, new = (json.loads(Path(path).read_text()) for path in (old_path, new_path))
    shared = old["models"].keys() & new["models"].keys()

    def names(survey, model_type):
        return [name for name, _ in survey["models"][model_type]["parameters"]]

    table = {
        "compared": [old["release"], new["release"]],
        "renamed": [name for name in new["renamed"] if name],
        "reordered": sorted(kind for kind in shared if names(old, kind) != names(new, kind)),
        "tied_by_default": sorted(
            kind for kind in shared if old["models"][kind]["tied"] and new["models"][kind]["tied"]
        ),
    }
    rows = ",\n".join(f' "{key}": {json.dumps(value)}' for key, value in table.items())
    TABLE.write_text(f"{{\n{rows}\n}}\n")


if __name__ == "__main__":
    {"dump": dump, "compare": compare}[sys.argv[1]](*sys.argv[2:])
