"""Runs a function in transformers 4.57, which lies in a folder of its own and has a process of its own."""

import inspect
import os
import pickle
import subprocess
import sys
from functools import cache
from pathlib import Path

import torch

FOLDER = Path(os.environ.get("TRANSFORMERS_4") or Path(sys.prefix, "transformers-4"))
_SERVER = """
import os, pickle, sys, warnings
answers, sys.stdout = os.fdopen(os.dup(1), "wb"), sys.stderr
warnings.simplefilter("ignore")
sys.modules["kernels"] = None  # The installed one needs a later huggingface_hub.
import torch, transformers
assert transformers.__version__.startswith("4.57"), "Run scripts/test.sh, which installs transformers 4.57."
transformers.logging.set_verbosity(50)
while sys.stdin.buffer.peek(1):
    folder, sources, name, arguments = pickle.load(sys.stdin.buffer)
    os.chdir(folder)
    exec(sources)
    try:
        answer = globals()[name](*arguments)
    except Exception as error:
        answer = RuntimeError(f"transformers 4.57: {error.__context__ or ''} {error!r}")
    pickle.dump(answer, answers)
    answers.flush()
"""


@cache
def _process():
    environment = os.environ | {"PYTHONPATH": str(FOLDER), "HF_HUB_OFFLINE": "1"}
    pipe = subprocess.PIPE
    return subprocess.Popen([sys.executable, "-c", _SERVER], stdin=pipe, stdout=pipe, env=environment, cwd=Path.home())


def call(function, *arguments):
    """The function is sent as its source, and may use only `torch`, `transformers` and `behaviour`."""
    sources, process = inspect.getsource(behaviour) + inspect.getsource(function), _process()
    pickle.dump((os.getcwd(), sources, function.__name__, arguments), process.stdin)
    process.stdin.flush()
    if isinstance(answer := pickle.load(process.stdout), RuntimeError):
        raise answer
    return answer


def behaviour(model):
    """The first output for tokens, and that for pixels, where the model takes those alone; and RoPE's frequencies."""
    ids, config = torch.arange(5, 35)[None], model.config
    size = getattr(config, "image_size", None)
    inputs = {"tokens": {"input_ids": ids} | ({"decoder_input_ids": ids} if config.is_encoder_decoder else {})}
    if model.main_input_name == "pixel_values":
        shape = (1, 3, *(size if isinstance(size, list | tuple) else [size or 64] * 2))
        inputs = {"pixels": {"pixel_values": torch.rand(shape, generator=torch.Generator().manual_seed(0))}}
    found = {}
    for name, given in inputs.items():
        try:
            torch.manual_seed(0)
            with torch.no_grad():
                found[name] = next(each for each in model.eval()(**given).values() if torch.is_tensor(each)).float()
        except Exception as error:
            found[f"error for {name}"] = repr(error)
    if not any(map(torch.is_tensor, found.values())):
        rates = [each.flatten() for name, each in model.named_buffers() if name.endswith("inv_freq")]
        found["frequencies"] = torch.cat([torch.ones(1), *rates]).log().round(decimals=3).unique()
    return found


def opened(folder, class_name):
    """The behaviour of the model in a folder, or why it has none."""
    import transformers

    try:
        kind = getattr(transformers, class_name)
        model, report = kind.from_pretrained(folder, attn_implementation="eager", output_loading_info=True)
    except Exception as error:
        return f"does not open it: {error!r}"
    return f"lacks {sorted(report['missing_keys'])[:2]}" if report["missing_keys"] else behaviour(model)


def difference(trained, found):
    """In words, or None."""
    if isinstance(found, str):
        return found
    for name, wanted in trained.items():
        if torch.is_tensor(wanted) and name not in found:
            return f"does not run it: {found}"
        if torch.is_tensor(wanted):
            tolerance = 1e-3 * float(wanted.nan_to_num(0, 0, 0).abs().max())
            if found[name].shape != wanted.shape or not found[name].allclose(wanted, 0, tolerance, equal_nan=True):
                return f"gives other results for {name}"
    return None


def assert_served_as(trained, folder="out"):
    """In both releases."""
    wanted, name = behaviour(trained), type(trained).__name__
    assert "tokens" in wanted or "pixels" in wanted, wanted
    assert difference(wanted, opened(folder, name)) is None
    assert difference(wanted, call(opened, folder, name)) is None
