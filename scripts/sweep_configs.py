"""Every architecture that transformers 4.57 and 5 both know: does 4.57 make of our result what 5 has trained?

    TRANSFORMERS_4=FOLDER python -m scripts.sweep_configs [MODEL_TYPE ...]

`scripts/test.sh` installs 4.57 into `.venv/transformers-4`, which is the default folder.

Each model is built small in 5, once as it is and once for each setting that the releases store differently, with a
value that is not the default. Its checkpoint and config are converted, and both releases open the result. They must
give the trained outputs, or else the conversion must have said that only 5 does. A model that takes more than tokens
or pixels is judged by its loading and its RoPE's frequencies. Each config is also saved at full size, with each of its
numbers and flags changed in turn, which covers the types that do not build small.

Where the releases differ at the default config too, the cause is in their code, and the type is only listed.
"""

import contextlib
import copy
import json
import multiprocessing
import os
import re
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

os.environ.update(OMP_NUM_THREADS="1", HF_HUB_OFFLINE="1")

import torch
import transformers
from transformers.models.auto import modeling_auto

import fsdpconv
from fsdpconv.model.config import Config
from fsdpconv.model.transformers4 import lost_on_4, restated
from fsdpconv.notes import LOG
from tests.support import transformers4, zoo

HEADS = ("IMAGE_TEXT_TO_TEXT", "SEQ_TO_SEQ_CAUSAL_LM", "MASKED_LM", "CAUSAL_LM", "IMAGE_CLASSIFICATION")
BANDS = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 16}
SCALINGS = {
    "linear": {"rope_type": "linear", "factor": 4.0},
    "yarn": {"rope_type": "yarn", "factor": 3.0, "original_max_position_embeddings": 16},
    "llama3": {"rope_type": "llama3", "factor": 8.0} | BANDS,
}
# RoPE and the tie are judged by the outputs. The others are not of the model, or are copies of a field further up.
IGNORED = (
    r"rope_parameters|tie_word|_version$|output_\w+$|return_dict|chunk_size_feed|is_encoder_decoder|coder\.vocab_size"
)
# With these flags, 5 and 4.57 tie other tensors, though both read the flag.
IN_THE_CODE = {("blip", "tie_word_embeddings[1]"), ("xlstm", "tie_word_embeddings[0]")}


def class_of(model_type):
    tables = (*(f"MODEL_FOR_{head}_MAPPING_NAMES" for head in HEADS), "MODEL_MAPPING_NAMES")
    name = next(filter(None, (getattr(modeling_auto, table).get(model_type) for table in tables)), None)
    return name if isinstance(name, str | None) else name[0]


def sections(config):
    yield config
    for value in vars(config).values():
        if isinstance(value, transformers.PreTrainedConfig):
            yield from sections(value)


def with_rope(config, change, kinds=None):
    """`change` gets each kind of layer's parameters, and their place."""
    for section in sections(config):
        stated = vars(section).get("rope_parameters") or {}
        nested = {kind: rope for kind, rope in stated.items() if isinstance(rope, dict)} or {"": stated}
        for place, (kind, rope) in enumerate(nested.items()):
            if rope and (not kind or kinds is None or kind in kinds):
                rope.update(change(rope, place, section))


def longrope(rope, place, section):
    size = getattr(section, "head_dim", None) or section.hidden_size // section.num_attention_heads
    pairs = int(size * rope.get("partial_rotary_factor", 1)) // 2
    factors = {"short_factor": [1.5] * pairs, "long_factor": [3.0] * pairs, "original_max_position_embeddings": 16}
    if hasattr(section, "original_max_position_embeddings"):
        section.original_max_position_embeddings = 16
    return {"rope_type": "longrope"} | factors


def other_value(value):
    if isinstance(value, bool | None):
        return not value
    if isinstance(value, list):
        return [*value[:-1], other_value(value[-1])] if value else value
    return {int: lambda: value // 2 + 3, float: lambda: min(value, 0.1) / 2}.get(type(value), lambda: value)()


def variants(config, old_fields):
    """Each is a name, and a function that changes a copy of the config."""
    yield "default", lambda config: None
    if any(vars(section).get("rope_parameters") for section in sections(config)):
        yield "theta", lambda config: with_rope(config, lambda *_: {"rope_theta": 70.0})
        yield "thetas", lambda config: with_rope(config, lambda rope, place, _: {"rope_theta": 30.0 + 200 * place})
        yield "partial", lambda config: with_rope(config, lambda *_: {"partial_rotary_factor": 0.75})
        for name, scaling in (*SCALINGS.items(), ("longrope", None)):

            def scaled(rope, place, section, scaling=scaling):
                is_text = rope.get("rope_type") != "axial"
                return {"rope_theta": 70.0} | (scaling or longrope(rope, place, section)) if is_text else {}

            yield name, lambda config, scaled=scaled: with_rope(config, scaled, ["full_attention"])
    for number, section in enumerate(sections(config)):
        known = old_fields.get(type(section).__name__, ())
        for name, value in vars(section).items():
            is_new = known and name not in known and name != "rope_parameters" and not name.startswith("_")
            if (
                (is_new or name == "tie_word_embeddings")
                and not name.startswith("output_")
                and other_value(value) != value
            ):

                def change(config, number=number, name=name, value=value):
                    vars(list(sections(config))[number])[name] = other_value(value)

                yield f"{name}[{number}]", change


def outcome(name, config, runs_by_default):
    """None if transformers 5 itself does not run such a model, or read back what it saves."""
    kind = getattr(transformers, name)
    try:
        config.architectures = [name]
        config.save_pretrained("ckpt")
        model = zoo.randomize(kind(kind.config_class.from_pretrained("ckpt", attn_implementation="eager")))
        model.config.save_pretrained("ckpt")
        trained = transformers4.behaviour(model)
        torch.save(model.state_dict(), "ckpt/model.pt")
    except Exception:
        return None
    if "frequencies" in trained and runs_by_default:
        return None
    try:
        result = fsdpconv.convert("ckpt", "out", fsync=False)
    except fsdpconv.Error as error:
        return f"refused: {error}"
    if fault := transformers4.difference(trained, transformers4.opened("out", name)):
        model.save_pretrained("own")
        return None if transformers4.difference(trained, transformers4.opened("own", name)) else f"5 {fault}"
    fault = transformers4.difference(trained, transformers4.call(transformers4.opened, os.path.abspath("out"), name))
    is_told = any("transformers 4" in note for note in (*result.notes, *result.warnings))
    return ("told" if is_told else f"4.57 {fault}") if fault else "needless note" if is_told else "alike"


def with_sizes_that_agree(config):
    """Those that the zoo has shrunk each on its own, and that only 4 needs to agree."""
    for section in sections(config):
        fields = vars(section)
        if "qk_head_dim" in fields and "qk_nope_head_dim" in fields:
            fields["qk_head_dim"] = fields["qk_nope_head_dim"] + fields["qk_rope_head_dim"]
            fields["num_key_value_heads"] = fields["num_attention_heads"]
        if re.search("(qwen.*_(vl|omni)|glm4v).*_text$", section.model_type):
            quarter = int(4 * fields["rope_parameters"].get("partial_rotary_factor", 1))
            fields["rope_parameters"]["mrope_section"] = [quarter, quarter // 2, quarter // 2]
    return config


def read_fields(folders):
    """For each folder, the sections of its config as this release has read them, without what it merely carries."""
    import inspect
    import json

    import transformers

    def fields_of(config):
        arguments = {name for kind in type(config).__mro__ for name in inspect.signature(kind.__init__).parameters}
        found = {}
        for name in arguments & {*vars(config), *config.attribute_map}:
            value = getattr(config, name, None)
            if isinstance(value, transformers.PretrainedConfig):
                found |= {f"{name}.{inner}": each for inner, each in fields_of(value).items()}
            else:
                found[name] = json.dumps(value, default=str, sort_keys=True)
        return found

    results = []
    for folder in folders:
        try:
            results.append(fields_of(transformers.AutoConfig.from_pretrained(folder)))
        except Exception as error:
            results.append(repr(error))
    return results


def fields_outcome(model_type):
    """At full size, and with each number and flag changed in turn, both must read every field that they share alike."""
    try:
        default = transformers.AutoConfig.for_model(model_type)
    except Exception:
        return None
    changes = [(0, None)] + [
        (number, name)
        for number, section in enumerate(sections(default))
        for name, value in vars(section).items()
        if type(value) in (bool, int, float) and not name.startswith("_")
    ]
    with tempfile.TemporaryDirectory() as work, contextlib.chdir(work):
        for place, (number, name) in enumerate(changes):
            fields = vars(list(sections(config := copy.deepcopy(default)))[number])
            if name and name != "use_bidirectional_attention":  # That is told of, as the outputs show.
                fields[name] = not fields[name] if type(fields[name]) is bool else fields[name] * 2 + 2
            with contextlib.suppress(Exception):  # 5 rejects some values.
                config.save_pretrained(f"{place}/saved")
                stated = json.loads(Path(f"{place}/saved/config.json").read_text())
                Path(f"{place}/ours").mkdir()
                ours = restated(Config(stated, stated, "", beside_checkpoint=True), is_tied=None).fields
                Path(f"{place}/ours/config.json").write_text(json.dumps(ours))
        saved, ours = ([f"{place}/{side}" for place in range(len(changes))] for side in ("saved", "ours"))
        readings = list(zip(read_fields(saved), read_fields(ours), transformers4.call(read_fields, ours), strict=True))
    if isinstance(readings[0][2], str):
        stated = default.to_diff_dict()
        return "told" if lost_on_4(Config(stated, stated, "", True)) else f"4.57 does not read it: {readings[0][2]}"
    faults, at_default = set(), None
    for trained, in_5, in_4 in readings:
        if isinstance(trained, dict) and isinstance(in_4, dict):
            names = [name for name in trained if not re.search(IGNORED, name)]
            faults |= {f"{name} in 5" for name in names if not isinstance(in_5, dict) or in_5[name] != trained[name]}
            differing = {
                name: (in_4[name], trained[name]) for name in names if in_4.get(name, trained[name]) != trained[name]
            }
            at_default = differing if at_default is None else at_default  # Such as one default in two spellings.
            faults |= {f"{name} in 4.57" for name in differing.keys() - at_default.keys()}
    return f"other values for {sorted(faults)}" if faults else "alike"


def sweep(job):
    model_type, old_fields = job
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(50)
    transformers.logging.disable_progress_bar()
    LOG.disabled = True
    name = class_of(model_type)
    small = name and hasattr(transformers, name) and zoo.small_model(name)
    at_default = transformers4.behaviour(small) if small else {}
    found, seen = {"fields": fields_outcome(model_type)}, set()
    for label, change in variants(small.config, old_fields) if small and name in old_fields else ():
        config = with_sizes_that_agree(copy.deepcopy(small.config))
        with contextlib.suppress(AttributeError):  # A tower without the sizes that longrope needs.
            change(config)
        if (text := str(config.to_dict())) not in seen:
            seen.add(text)
            with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
                found[label] = outcome(name, config, "frequencies" not in at_default)
            if found["default"] not in ("alike", "told", "needless note"):
                break
    return model_type, {label: each for label, each in found.items() if each}


def fields_of_configs():
    """By class, and empty for the classes that are no configs. This runs in 4.57."""
    import contextlib

    import transformers

    found, pending = dict.fromkeys(transformers.__all__, ()), []
    for model_type in transformers.CONFIG_MAPPING.keys():  # noqa: SIM118 - a lazy mapping
        with contextlib.suppress(Exception):
            pending.append(transformers.AutoConfig.for_model(model_type))
    found["model types"] = list(transformers.CONFIG_MAPPING.keys())
    for config in pending:
        if not found.get(type(config).__name__):
            found[type(config).__name__] = list(vars(config))
            pending += [value for value in vars(config).values() if isinstance(value, transformers.PretrainedConfig)]
    return found


def main(wanted):
    old_fields, tally = transformers4.call(fields_of_configs), Counter()
    types = wanted or [kind for kind in old_fields["model types"] if kind in transformers.CONFIG_MAPPING]
    with multiprocessing.get_context("spawn").Pool() as pool:
        for model_type, found in pool.imap_unordered(sweep, [(kind, old_fields) for kind in types]):
            tally["types"] += 1
            tally["types that ran"] += "default" in found
            for label, result in found.items():
                is_in_the_code = label in ("default", "fields") and result.startswith("4.57")
                is_in_the_code = is_in_the_code or (model_type, label) in IN_THE_CODE
                verdict = result if result in ("alike", "told", "needless note") else "failed"
                tally["types whose code differs" if is_in_the_code else verdict] += 1
                if result != "alike":
                    print(f"{model_type}, {label}: {' '.join(result.split())[:200]}", flush=True)
    print(", ".join(f"{count} {verdict}" for verdict, count in sorted(tally.items())))
    return int(tally["failed"] > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
