"""Rebuild fsdpconv/model/transformers5.json from two installed transformers releases.

    python scripts/survey_transformers.py dump old.json     # with transformers 4.57.6
    python scripts/survey_transformers.py dump new.json     # with the tested transformers 5
    python scripts/survey_transformers.py compare old.json new.json

`dump` builds every architecture from its default config on the meta device, and lists the fields of each config.
"""

import inspect
import json
import os
import re
import sys
import warnings
from pathlib import Path

TABLE = Path(__file__).parents[1] / "fsdpconv" / "model" / "transformers5.json"
# Fields that only transformers 5 has, and that leave the outputs alone or are dealt with by name.
HARMLESS = re.compile(
    r"use_(\w*mambapy|\w+_kernels|associative_scan)|initializer_range|\w+_predict_layers|layer_types|scale"
    r"|max_position_embeddings"
)
RENAMED_WITHOUT_ALIAS = {"videomae": {"qv_bias": "qkv_bias"}}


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


def describe_configs(config, found):
    """Adds the class of this config to those `found`, and the classes of those nested in it."""
    kind = type(config)
    files = Path(inspect.getfile(kind)).parent.glob("modeling_*.py")
    source = "".join(file.read_text() for file in files if not re.search("_(tf|flax)_", file.name))
    found[kind.__name__] = {
        "type": kind.model_type,
        "fields": json.loads(json.dumps(config.to_dict(), default=str)),
        "aliases": kind.attribute_map,
        "arguments": [name for base in kind.__mro__ for name in inspect.signature(base.__init__).parameters],
        "read": sorted(set(re.findall(r"config(?:\.|,\s*\")(\w+)", source))),
    }
    for value in vars(config).values():
        if hasattr(value, "attribute_map") and type(value).__name__ not in found:
            describe_configs(value, found)


def dump(path):
    os.environ["HF_HUB_OFFLINE"] = "1"
    warnings.simplefilter("ignore")
    import transformers

    transformers.logging.set_verbosity_error()
    modern = transformers.__version__ >= "5"
    renamed, models = set(renamed_types() if modern else ()), {}
    configs = {}
    for model_type in transformers.CONFIG_MAPPING.keys():  # noqa: SIM118 - a lazy mapping
        try:
            describe_configs(transformers.AutoConfig.for_model(model_type), configs)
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
        json.dumps(
            {"release": transformers.__version__, "renamed": sorted(renamed), "models": models, "configs": configs}
        )
    )


def compare_fields(old_configs, new_configs):
    from fsdpconv.model.rope import FIELDS_OF_4

    defaults, names, only_in_5 = {}, {}, {}
    for kind in sorted(old_configs.keys() & new_configs.keys()):
        old, new = old_configs[kind], new_configs[kind]
        if not (model_type := new["type"]):
            continue
        renamed = {
            saved: alias
            for alias, saved in new["aliases"].items()
            if alias in old["fields"]
            and alias not in new["fields"]
            and saved not in old["aliases"]
            and (saved not in old["fields"] or alias in old["arguments"])
        } | RENAMED_WITHOUT_ALIAS.get(model_type, {})
        restated = {*FIELDS_OF_4, *renamed.values(), "global_attn_every_n_layers", "tie_word_embeddings"}
        defaults[model_type] = {
            name: value for name, value in old["fields"].items() if name in restated and value is not None
        }
        known = {*old["fields"], *old["arguments"], *old["aliases"], *old["read"], *renamed, "rope_parameters"}
        added = {
            name: value
            for name, value in new["fields"].items()
            if name not in known and name in new["read"] and not HARMLESS.fullmatch(name)
        }
        names |= {model_type: renamed} if renamed else {}
        only_in_5 |= {model_type: added} if added else {}
    return {"defaults_in_4": defaults, "names_in_4": names, "defaults_only_in_5": only_in_5}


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
    } | compare_fields(old["configs"], new["configs"])
    rows = ",\n".join(f' "{key}": {json.dumps(value)}' for key, value in table.items())
    TABLE.write_text(f"{{\n{rows}\n}}\n")


if __name__ == "__main__":
    {"dump": dump, "compare": compare}[sys.argv[1]](*sys.argv[2:])
