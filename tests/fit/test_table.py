"""The shipped table."""

import fnmatch
import json
import subprocess
import sys

import pytest
import transformers

from fsdpconv.fit import table
from fsdpconv.model.hub_model import SMALL_FILES
from tests.support.common import ROOT

_ADVICE = "The table is stale. Run: python -m scripts.model_table"


def test_it_was_generated_from_the_tested_transformers():
    assert table.header()["transformers"] == transformers.__version__, _ADVICE


@pytest.mark.parametrize("model_type", ["olmoe", "t5"])
def test_the_generator_still_gives_it(model_type):
    code = f"import json, scripts.model_table.entries as e; print(json.dumps(e.entry_for({model_type!r})[0]))"
    printed = subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True, capture_output=True).stdout
    assert json.loads(printed.splitlines()[-1]) == table.entry(model_type), _ADVICE


def test_every_declared_tokenizer_file_is_fetched_from_the_hub():
    for name in table.header()["tokenizer_files"]:
        assert any(fnmatch.fnmatch(name, pattern) for pattern in SMALL_FILES), name
