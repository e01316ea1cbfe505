import os

# Before torch is imported: tests fork, which a thread pool does not survive.
os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo", TOKENIZERS_PARALLELISM="false")

import shutil
from types import SimpleNamespace

import pytest

from fsdpconv.cli.main import run
from tests.support.common import CASES
from tests.support.skips import is_expected


def pytest_addoption(parser):
    parser.addoption("--strict-skips", action="store_true", help="fail on a skip that support/skips.py does not list")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("--strict-skips") and not is_expected(reason := report.longrepr[2]):
        report.outcome, report.longrepr = "failed", f"A skip that tests/support/skips.py does not list. {reason}"
    return report


@pytest.fixture(autouse=True)
def scratch_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def cli(capsys):
    """Run the command line in this process, and require an exit status."""

    def invoke(*arguments, status=0):
        capsys.readouterr()
        code = run([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        assert code == status, out + err
        return SimpleNamespace(out=out, err=err, text=out + err)

    return invoke


@pytest.fixture
def copy_case(tmp_path):
    """Copy a fixture into the working directory, where it may be damaged. The copies have today's date."""
    return lambda name: shutil.copytree(CASES / name, tmp_path, copy_function=shutil.copy, dirs_exist_ok=True)
