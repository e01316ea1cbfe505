"""A result has the files that a loader opens, and none that only sound like them."""

import json
import os
from pathlib import Path

import pytest
import torch
import transformers

import fsdpconv
from tests.problems.cases import publish
from tests.support.common import edit_json, language_model, load_strictly, read_json, save_dcp, snapshot

PRIVATE = [
    *("token.json", "tokenizer_api_key.txt", "spam_filter.model", "build_vocab.py", "customer_vocab.csv", "vocab.log"),
    *("vocab.txt", "dict.txt", "keys.tiktoken", "trainer_config.yaml", "license_key.txt", "notices_to_staff.json"),
    *("train_tokenizer/corpus.txt", "custom_generate/notes.txt", "additional_chat_templates/keys.env"),
]


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


def scatter(folder):
    for name in PRIVATE:
        write(f"{folder}/{name}", '{"api_key": "made up"}')


@pytest.fixture
def needed():
    """The files that save_pretrained wrote into `base`."""
    save_dcp(publish(language_model()).state_dict())
    return sorted(snapshot("base"))


def copied():
    return sorted(snapshot("out").keys() - {"model.safetensors.index.json"})


@pytest.mark.parametrize(("folder", "has_tokenizer"), [("ckpt", True), ("ckpt", False), ("base", False)])
def test_private_files_are_not_copied(folder, has_tokenizer, needed):
    if has_tokenizer:
        transformers.AutoTokenizer.from_pretrained("base").save_pretrained("ckpt")
    scatter(folder)
    fsdpconv.convert("ckpt", "out", model="base")
    assert copied() == needed


def test_private_files_are_not_pushed(needed):
    scatter("base")
    for name in (papers := ["README.md", "LICENSE", "NOTICE.txt"]):
        write(f"base/{name}", "Use it freely.")
    assert sorted(fsdpconv.push("base", "me/model", dry_run=True).files) == sorted(needed + papers)


def test_another_librarys_folder_has_only_its_own_settings():
    save_dcp({"encoder.weight": torch.rand(4, 4)})
    write("ckpt/config.json", json.dumps({"type": "act", "dim_model": 4}))
    write("ckpt/policy_preprocessor.json", json.dumps({"steps": []}))
    scatter("ckpt")
    fsdpconv.convert("ckpt", "out")
    assert copied() == ["config.json", "model.safetensors", "policy_preprocessor.json"]


OWN_TOKENIZER = """from transformers import PreTrainedTokenizer
class Own(PreTrainedTokenizer):
    vocab_files_names = {"vocab_file": "words/all.tsv"}
    vocab_size = 2
    def __init__(self, vocab_file, **options):
        self.words = open(vocab_file).read().split()
        super().__init__(**options)
    def get_vocab(self):
        return {word: number for number, word in enumerate(self.words)}
if __name__ == "__main__":
    open("token.json")
"""


def test_a_tokenizers_own_code_brings_the_files_that_it_declares_and_no_others(needed, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", "modules")
    scatter("ckpt")
    write("ckpt/own.py", OWN_TOKENIZER)
    write("ckpt/words/all.tsv", "one two")
    write("ckpt/tokenizer_config.json", json.dumps({"auto_map": {"AutoTokenizer": ["own.Own", None]}}))
    fsdpconv.convert("ckpt", "out", model="base")
    assert transformers.AutoTokenizer.from_pretrained("out", trust_remote_code=True).words == ["one", "two"]
    assert not snapshot("out").keys() & PRIVATE


def test_files_that_transformers_opens_by_name_are_kept(needed):
    for name in (names := {"tiktoken.model", "tokenizer.4.0.0.json", "spk_dict.pt"}):
        write(f"base/{name}", "{}")
    edit_json("base/tokenizer_config.json", fast_tokenizer_files=["tokenizer.4.0.0.json"])
    fsdpconv.convert("ckpt", "out", model="base")
    assert names <= snapshot("out").keys()


def test_a_base_in_the_hubs_cache_gives_copies_of_its_links(needed):
    os.renames("base", base := f"cache/snapshots/{'0' * 40}")
    for number, name in enumerate(needed):
        os.renames(f"{base}/{name}", f"cache/blobs/{number:040}")
        Path(base).mkdir(parents=True, exist_ok=True)
        Path(base, name).symlink_to(f"../../blobs/{number:040}")
    fsdpconv.convert("ckpt", "out", model=base)
    assert copied() == needed and not any(path.is_symlink() for path in Path("out").iterdir())
    assert transformers.AutoTokenizer.from_pretrained("out").convert_tokens_to_ids("w5") == 5


def test_a_link_to_a_shared_file_of_the_same_name_is_followed(needed):
    os.renames("base/tokenizer.json", "shared/tokenizer.json")
    Path("base/tokenizer.json").symlink_to("../shared/tokenizer.json")
    fsdpconv.convert("ckpt", "out", model="base")
    assert snapshot("out")["tokenizer.json"] == snapshot("shared")["tokenizer.json"]


def test_a_card_that_links_to_a_private_file_is_not_pushed(needed):
    write("home/.netrc", "password made-up")
    Path("base/README.md").symlink_to("../home/.netrc")
    with pytest.raises(fsdpconv.Error) as refusal:
        fsdpconv.push("base", "me/model", dry_run=True)
    assert refusal.value.code == "link"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_json_as_windows_saves_it_gives_the_result_of_clean_json(encoding, needed):
    def convert_from(encoding):
        for name, fields in settings.items():
            Path("base", name).write_bytes(json.dumps(fields, ensure_ascii=False).encode(encoding))
        Path("base/chat_template.jinja").write_text("größer", encoding)
        fsdpconv.convert("ckpt", encoding, model="base")
        return snapshot(encoding)

    settings = {name: read_json(f"base/{name}") for name in needed if name.endswith(".json")}
    settings["config.json"]["comment"] = "größer"
    assert convert_from(encoding) == convert_from("utf-8")
    assert load_strictly(encoding).config.comment == "größer"


def test_a_text_as_windows_saves_it_has_the_same_loss(needed):
    def run_on(data):
        Path("text.txt").write_bytes(data)
        run = fsdpconv.check("ckpt", model="base", text="text.txt").run
        return run.loss, run.tokens

    text = "w5 w6 w7\nw8 w9 w5\n"
    saved = [text.replace("\n", "\r\n").encode(encoding) for encoding in ("utf-8-sig", "utf-16")]
    assert set(map(run_on, saved)) == {run_on(text.encode())}
