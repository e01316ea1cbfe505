"""The table that scripts/model_table writes: a cache of what transformers builds, as formulas over the config.

After a header, each line is `[model type, entry]`, so that only one need be parsed. An entry has `sections` (see
fields.py), the values that were `tried` in each (see tried.py), `classes`, and the `facts` that those share. A class
lists its facts by number. In a fact, `@` stands for the class's `base` prefix, and `{i}`, `{j}`... for the numbers of
layers and the like. A null stands where no formula was found, and a config that needs it is left to transformers.

    ["tensor", name, sizes, traits]     sizes are numbers or formulas; traits are Parameter's other fields
    ["count", name, formula]            how many `layers.{i}` there are
    ["when", name, formula]             when a module or tensor exists
    ["rule" | "variant", before, after, operations]
    ["tie", alias, kept, formula]
    ["scope", prefix, published prefix]     of a sub-model that is published elsewhere
"""

from __future__ import annotations

import json
from functools import cache
from pathlib import Path
from typing import Any

FORMAT_VERSION = 2
PATH = Path(__file__).with_name("architectures.jsonl")

Entry = dict[str, Any]


@cache
def entry(model_type: str) -> Entry | None:
    start = json.dumps([model_type]).encode().removesuffix(b"]") + b","
    with PATH.open("rb", buffering=1 << 18) as lines:
        for line in lines:
            if line.startswith(start):
                found: Entry = json.loads(line)[1]
                return found
    return None
