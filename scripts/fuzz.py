"""Fuzz one parser with atheris, starting from a real checkpoint's metadata.

    pip install atheris
    python scripts/fuzz.py TARGET [libFuzzer options, such as -max_total_time=600]

The targets are listed in tests/support/mutation.py. A finding is written to crash-*, timeout-* or oom-*.
"""

import logging
import sys
import tempfile
from pathlib import Path

import atheris

sys.path.insert(0, str(Path(__file__).parents[1]))
with atheris.instrument_imports(include=["fsdpconv"]):
    # The package loads its jobs lazily, which would escape instrumentation.
    import fsdpconv.api.inspect
    import fsdpconv.api.to_dcp  # noqa: F401
    from tests.support.mutation import TARGETS, Target


def main():
    if len(sys.argv) < 2 or sys.argv[1] not in TARGETS:
        sys.exit(f"{__doc__}\nTargets: {', '.join(TARGETS)}")
    logging.disable()
    with tempfile.TemporaryDirectory() as scratch:
        target, seeds = Target(sys.argv[1], Path(scratch)), Path(scratch, "seeds")
        seeds.mkdir()
        (seeds / "original").write_bytes(target.original)
        bounds = ["-timeout=10", "-rss_limit_mb=1024", f"-max_len={2 * len(target.original)}"]
        atheris.Setup(
            [sys.argv[0], str(seeds), *bounds, *sys.argv[2:]], lambda data: None if target.exercise(data) else 0
        )
        atheris.Fuzz()


if __name__ == "__main__":
    main()
