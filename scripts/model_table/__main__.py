"""Regenerate fsdpconv/matching/architectures.jsonl and model/tokenizers.json from the installed transformers.

    python -m scripts.model_table [MODEL_TYPE ...]

With model types, only their lines are replaced. Each type is built on the meta device some hundreds of times, so all of
them take about an hour of processor time. Nothing is downloaded.
"""

import json
import multiprocessing
import os
import sys
import warnings

os.environ.update(HF_HUB_OFFLINE="1", USE_HUB_KERNELS="NO", OMP_NUM_THREADS="1")

import transformers

from fsdpconv.matching import table
from fsdpconv.model.assets import tokenizer
from scripts.model_table.entries import entry_for
from scripts.model_table.tokenizers import tokenizer_files, tokenizer_of
from scripts.model_table.types import MODEL_TYPES


def line_for(model_type):
    try:
        entry, reason = entry_for(model_type), "no formulas were found for some of its tensors"
    except Exception as error:  # A default config may be incomplete, or need another package.
        entry, reason = None, f"{type(error).__name__}: {' '.join(str(error).split())[:100]}"
    print(f"Made {model_type}" if entry else f"Left out {model_type}: {reason}", flush=True)
    return model_type, json.dumps([model_type, entry], separators=(",", ":")) if entry else None


def main(wanted):
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    lines = {json.loads(line)[0]: line for line in table.PATH.read_text().splitlines()[1:]} if wanted else {}
    with multiprocessing.get_context("fork").Pool(maxtasksperchild=20) as pool:
        lines |= pool.imap_unordered(line_for, wanted or MODEL_TYPES)
    tokenizers = {"files": tokenizer_files(), "class_of": tokenizer_of()}
    tokenizer.TABLE.write_text(json.dumps(tokenizers, sort_keys=True) + "\n")
    header = {"version": table.FORMAT_VERSION, "transformers": transformers.__version__}
    rows = [json.dumps(header), *(line for _, line in sorted(lines.items()) if line)]
    table.PATH.write_text("".join(f"{row}\n" for row in rows))


if __name__ == "__main__":
    main(sys.argv[1:])
