"""How many threads a job takes."""

import os
import resource
from types import SimpleNamespace

import pytest

from fsdpconv.parallel import ThreadPool


@pytest.mark.parametrize(
    ("cores", "asked", "cached", "cold"), [(1, None, 2, 4), (3, None, 3, 6), (64, None, 8, 8), (2, 1, 1, 1)]
)
def test_the_default_doubles_once_reads_go_to_the_disk(monkeypatch, cores, asked, cached, cold):
    usage = SimpleNamespace(ru_inblock=100)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(cores))
    monkeypatch.setattr(resource, "getrusage", lambda _: usage)
    pool = ThreadPool(asked)
    assert pool.threads == cached
    usage.ru_inblock = 1_000_000
    assert pool.threads == cold
