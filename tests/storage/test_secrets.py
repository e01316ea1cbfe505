"""A URL's password and query open the source, and show nowhere."""

import logging
import pickle
import shutil
import traceback
from pathlib import Path
from urllib.parse import quote

import peft
import pytest
import torch
from safetensors.torch import save_file

import fsdpconv
from fsdpconv.locations import Location
from tests.problems.cases import publish
from tests.support.common import assert_same, edit_json, language_model, read_folder, save_dcp, snapshot

SECRET = "madeUp7Secret"


@pytest.fixture
def private(web):
    """Serves `base`, `ckpt`, a run and an archive. `site` has the password."""
    state = publish(language_model()).state_dict()
    for folder in ("ckpt", "run/step-1", "run/step-2"):
        save_dcp(state, folder)
    shutil.make_archive("packed", "zip", ".", "ckpt")
    web.login, web.query = f"reader:{SECRET}", f"X-Amz-Expires=9&X-Amz-Signature={SECRET}"
    web.site, web.state = web.url.replace("//", f"//{web.login}@"), state
    return web


@pytest.mark.parametrize(
    ("line", "status"),
    [
        ("to-safetensors {site}/ckpt out --model {site}/base --tokenizer {site}/base", 0),
        ("to-safetensors zip://ckpt::{url}/packed.zip?{query} out --part 0/2 --max-shard-size 6kb", 0),
        ("to-safetensors {site}/run out --step all", 0),
        ("to-safetensors {url}/run?{query} out --step all --model {url}/base?{query}", 0),
        ("to-torch {url}/base/model.safetensors?{query} out", 0),
        ("average {site}/run out --last 2", 0),
        ("inspect {site}/ckpt --model {site}/base", 0),
        ("inspect {site}/run --step all", 0),
        ("check {site}/ckpt --model {site}/base", 0),
        ("diff {site}/ckpt {site}/run/step-1", 0),
        ("push {site}/ckpt me/model --dry-run", 0),
        ("inspect {site}/run", 1),
        ("inspect {site}/absent", 1),
        ("inspect {url}/ckpt/.metadata?{query}-wrong", 1),
        ("inspect zip://ckpt::{site}/absent.zip", 1),
        ("inspect nosuch://reader:{secret}@host/ckpt?sig={secret}", 1),
        ("to-safetensors ckpt out --model {site}/absent", 1),
        ("to-safetensors ckpt {site}/out", 2),
        ("inspect ckpt --dtype {site}", 2),
        ("inspect ckpt --threads={site}", 2),
        ("diff ckpt ckpt {site}/ckpt", 2),
    ],
)
def test_no_command_prints_logs_or_stores_a_secret(line, status, private, cli, caplog):
    caplog.set_level(logging.DEBUG)
    words = line.format(site=private.site, url=private.url, query=private.query, secret=SECRET).split()
    for options in ([], ["--json"]):
        assert SECRET not in cli(*words, *options, status=status).text + caplog.text
        assert not [name for name, data in snapshot(".").items() if SECRET in name or SECRET.encode() in data]
        shutil.rmtree("out") if Path("out").is_dir() else Path("out").unlink(missing_ok=True)


def test_pythons_results_and_tracebacks_have_none(private):
    result = fsdpconv.convert(f"{private.site}/ckpt", "out", model=f"{private.site}/base")
    assert_same(read_folder("out"), private.state)
    assert result.source == f"{private.url}/ckpt" and SECRET.encode() not in pickle.dumps(result)
    with fsdpconv.open_checkpoint(f"{private.site}/ckpt") as checkpoint:
        assert SECRET not in repr(checkpoint) + repr(next(iter(checkpoint.values())))
    private.closed.append("__0_0.distcp")
    for url in (f"{private.site}/ckpt", f"tar://ckpt::{private.url}/absent.tar?{private.query}"):
        with pytest.raises(fsdpconv.Error) as refusal:
            fsdpconv.load_state_dict(url)
        assert SECRET not in "".join(traceback.format_exception(refusal.value))


def test_an_adapter_names_its_base_without_the_password(private):
    adapted = peft.get_peft_model(language_model(), peft.LoraConfig(r=2, init_lora_weights=False))
    save_dcp({name: tensor for name, tensor in adapted.state_dict().items() if "lora_" in name}, "lora")
    fsdpconv.convert("lora", "out", model=f"{private.site}/base", lora_alpha=8)
    assert peft.PeftConfig.from_pretrained("out").base_model_name_or_path == f"{private.url}/base"


def test_a_password_in_an_adapters_own_config_is_not_passed_on(private):
    peft.get_peft_model(language_model(), peft.LoraConfig(r=2, init_lora_weights=False)).save_pretrained("lora")
    edit_json("lora/adapter_config.json", base_model_name_or_path=f"{private.site}/base")
    fsdpconv.convert("lora", "out")
    assert peft.PeftConfig.from_pretrained("out").base_model_name_or_path == f"{private.url}/base"


def test_a_password_with_escapes_opens_the_source(private):
    private.login = f"reader:{(password := f'a/b@c?{SECRET}#')}"
    result = fsdpconv.convert(private.url.replace("//", f"//reader:{quote(password, safe='')}@") + "/ckpt", "out")
    assert_same(read_folder("out"), private.state)
    assert SECRET not in repr(result)


def test_urls_that_differ_only_in_their_queries_are_two_files(web):
    for version in (1, 3):
        save_file({"weight": torch.full((4, 4), float(version))}, f"{version}.safetensors")
    web.translate = lambda path: f"/{path[-1]}.safetensors" if "?" in path else "/absent"
    urls = [f"{web.url}/model.safetensors?version={version}" for version in (1, 3)]
    fsdpconv.average(urls, "out")
    assert_same(read_folder("out"), {"weight": torch.full((4, 4), 2.0)})
    assert not fsdpconv.diff(*urls).equal


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        ("https://token@host:8443/a/b?sig=1", "https://host:8443/a/b"),
        ("https://me:p/a@s?s#@host/a", "https://host/a"),
        ("sftp://me:pass@host/a", "sftp://me@host/a"),
        ("abfs://box@account.dfs.core.windows.net/a?sig=1", "abfs://box@account.dfs.core.windows.net/a"),
        ("zip://ckpt::simplecache::https://me:pass@host/a.zip?sig=1", "zip://ckpt::simplecache::https://host/a.zip"),
        ("hf://org/model@v2/a", "hf://org/model@v2/a"),
        ("s3://bucket/why?/lr[1]#2", "s3://bucket/why?/lr[1]#2"),
        ("s3://bucket/sweep?lr=1/step-1", "s3://bucket/sweep?lr=1/step-1"),
        ("s3://bucket/a?X-Amz-Signature=1", "s3://bucket/a"),
        ("runs/a:b@c?d=e", "runs/a:b@c?d=e"),
    ],
)
def test_the_printable_form(given, shown):
    assert (f"{Location(given)}", Location(given).secret) == (shown, given)
