"""A base model on a stand-in Hub, read with the real client."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import fsdpconv
from fsdpconv.locations import Location
from fsdpconv.storage.systems import connect
from tests.support.common import COMMAND, assert_same, language_model, read_folder, snapshot
from tests.support.hub_reading import REPOSITORY, ReadableHub
from tests.support.peft_runs import train

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture
def hub():
    model = language_model(hidden_size=512, intermediate_size=2048)
    train(model, target_modules="all-linear")
    model.save_pretrained("published", max_shard_size="10MB")
    fsdpconv.convert("saved", "expected", model="published", lora="merge")
    with ReadableHub() as server:
        server.publish("published")
        yield server
        server.shutdown()


def run(hub, *command):
    """The client reads its endpoint on import, so each run is a process."""
    clean = {name: value for name, value in os.environ.items() if not name.upper().startswith(("HF_", "HUGGING"))}
    clean |= {"HF_ENDPOINT": hub.url, "HF_HOME": "home", "HF_HUB_DISABLE_XET": "1", "NO_PROXY": "127.0.0.1"}
    done = subprocess.run(command, env=clean, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stderr


def merge(hub, model=REPOSITORY):
    said = run(hub, *COMMAND, "to-safetensors", "saved", "out", "--lora", "merge", "--model", model)
    assert_same(read_folder("out"), read_folder("expected"))
    return said


def size_of_base():
    return sum(map(len, snapshot("published").values()))


def test_a_merge_fetches_the_base_once(hub):
    merge(hub)
    assert size_of_base() < sum(hub.sent) < 1.1 * size_of_base() and len(hub.sent) < 60


def test_shards_in_the_cache_are_not_fetched(hub):
    shard = max(Path("published").iterdir(), key=lambda path: path.stat().st_size)
    run(hub, sys.executable, "-c", f"import huggingface_hub as h; h.hf_hub_download({REPOSITORY!r}, {shard.name!r})")
    hub.sent.clear()
    merge(hub)
    assert sum(hub.sent) < 1.1 * (size_of_base() - shard.stat().st_size)


def test_the_weights_are_those_of_the_configs_commit(hub):
    language_model(hidden_size=512, intermediate_size=2048, seed=1).save_pretrained("newer", max_shard_size="10MB")

    def move_on(request):
        if request.command == "GET" and "config.json" in request.path and len(hub.commits) == 1:
            hub.publish("newer")

    hub.before = move_on
    merge(hub)
    assert len(hub.commits) == 2


def test_a_rate_limit_is_waited_out(hub):
    limits = [(429, {}, {"RateLimit": '"resolvers";r=0;t=0'})] * 6
    hub.before = lambda request: limits.pop() if limits and "Range" in request.headers else None
    assert "Waiting" in merge(hub) and not limits


@pytest.mark.parametrize("model", ["model", f"{REPOSITORY}@release/v1", f"{REPOSITORY}/inner@refs/pr/3"])
def test_ids_without_an_owner_and_with_slashes(model, hub):
    hub.publish("published", "release/v1")
    os.renames("published", "outer/inner")
    hub.publish("outer", "refs/pr/3")
    merge(hub, model)


def test_a_repository_has_no_folder_above_it():
    """A folder named `model` may be a part of nanotron's checkpoint, which is then looked for one level up."""
    system, path = connect(Location("hf://someone/model"))
    assert system.parent_of(f"{path}/step_1") == path == system.parent_of(path)
