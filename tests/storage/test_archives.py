"""Checkpoints inside archives and on a web server, read by many threads."""

import shutil
from pathlib import Path

import pytest
import torch

import fsdpconv
from tests.support.common import assert_same, read_folder, save_dcp


def weights(seed):
    generator = torch.Generator().manual_seed(seed)
    return {f"layers.{n}.weight": torch.rand(300, 1000, generator=generator) for n in range(12)}


@pytest.mark.parametrize("kind", ["tar", "zip"])
def test_one_path_in_two_archives(kind):
    urls = []
    for seed in range(2):
        save_dcp(weights(seed), f"{seed}/ckpt", single_file_per_rank=False)
        urls.append(f"{kind}://ckpt::{shutil.make_archive(str(seed), kind, str(seed), 'ckpt')}")
    fsdpconv.convert(urls[0], "out", threads=16, no_crc=True)
    assert_same(read_folder("out"), weights(0))
    assert not fsdpconv.diff(*urls).equal


def test_a_folder_with_an_index_page(web):
    save_dcp(weights(0))
    fsdpconv.convert(f"{web.url}/ckpt", "out")
    assert_same(read_folder("out"), weights(0))


def test_a_file_in_a_closed_folder_and_a_closed_file(web):
    Path("ckpt").mkdir()
    torch.save(weights(0), "ckpt/model.pt")
    web.closed.append("ckpt")
    fsdpconv.convert(f"{web.url}/ckpt/model.pt", "out")
    assert_same(read_folder("out"), weights(0))
    web.closed.append("model.pt")
    web.asked.clear()
    with pytest.raises(fsdpconv.SourceError, match=r"403.*denied"):
        fsdpconv.convert(f"{web.url}/ckpt/model.pt", "second")
    assert len(web.asked) == 1


@pytest.mark.parametrize("kind", ["tar", "zip"])
def test_an_archive_of_the_working_directory_by_the_url_that_is_advised(kind):
    save_dcp(weights(0), "run/ckpt")
    with pytest.raises(fsdpconv.SourceError, match="is an archive") as refusal:
        fsdpconv.inspect(shutil.make_archive("run", kind, "run"))
    fsdpconv.convert(str(refusal.value).split()[-3], "out")
    assert_same(read_folder("out"), weights(0))
