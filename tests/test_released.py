"""What each release offered still works, and what it stored still opens. See fixtures/make/released.py."""

import shutil
from pathlib import Path

import pytest

import fsdpconv
from tests.support.common import CASES, FIXTURES, assert_matches_case, snapshot
from tests.support.interface import offered

CASE = "dcp-llama-uneven"
LONG = "a-long-name-" * 6


@pytest.fixture(params=sorted((FIXTURES / "released").iterdir()), ids=lambda path: path.name)
def release(request):
    return request.param


def convert(out="out", **options):
    return fsdpconv.convert(
        CASES / CASE / "ckpt", out, model=CASES / CASE / "model", **{"max_shard_size": "2kb"} | options
    )


def restore(state, out="out"):
    """Put a release's unfinished work where it left it. Gives its finished shards."""
    root = shutil.copytree(state, Path(f".{out[:60]}.fsdpconv-partial"))
    return sorted(root.glob("*/files/*.safetensors"))


def inodes(paths):
    return {path.name: (path.stat().st_ino, path.stat().st_mtime_ns) for path in paths}


def assert_complete(release, out="out"):
    assert snapshot(out) == snapshot(release / "out") and not list(Path().glob(".*partial"))


def test_the_interface_is_still_offered(release):
    released = (release / "interface.txt").read_text().splitlines()
    released = [line.replace("fsync=False", "fsync=True") for line in released]  # The changelog has the upgrade step.
    assert len(released) > 300 and sorted(set(released) - set(offered(FIXTURES))) == []


def test_its_layout_and_its_output_open(release):
    fsdpconv.convert(CASES / "flat-111-gpt2-tied/ckpt", "flat", layout=release / "layout.json")
    assert_matches_case("flat", "flat-111-gpt2-tied")
    fsdpconv.convert(release / "out", "again")
    assert_matches_case("again", CASE)


@pytest.mark.parametrize("out", ["out", LONG])
@pytest.mark.parametrize(
    ("state", "options"), [("interrupted", {"resume": True}), ("part-0-of-2", {"part": "1/2"})], ids=["resume", "parts"]
)
def test_its_unfinished_work_is_finished_with_the_shards_kept(state, options, out, release):
    kept = inodes(restore(release / state, out))
    assert convert(out, **options).complete
    assert_complete(release, out)
    assert kept and kept.items() <= inodes(Path(out).iterdir()).items()


@pytest.mark.parametrize(
    ("state", "runs"),
    [
        ("interrupted", [{"resume": True}]),
        ("part-0-of-2", [{"part": "1/2"}]),
        ("part-0-of-2", [{"part": "0/2"}, {"part": "1/2"}]),
    ],
)
def test_what_it_left_is_compared_with_the_source(state, runs, release):
    shard = restore(release / state)[0]
    shard.write_bytes(shard.read_bytes()[:-4] + b"????")
    shard.with_name("model-00001-of-00099.safetensors").touch()
    for options in runs:
        convert(**options)
    assert_complete(release)


def test_the_parts_that_it_left_for_another_long_name_are_left_alone(release):
    kept = inodes(shards := restore(release / "part-0-of-2", LONG))
    assert not convert(
        f"{LONG}other", part="1/2", rename=["gate_proj=x", "up_proj=gate_proj", r"\.x\.=.up_proj."]
    ).complete
    assert inodes(shards) == kept
