"""Time fsdpconv beside its peers, as whole processes, and check what it writes.

    python benchmarks/run.py WORK_DIR [CASE ...] [--rounds 7] [--peer-rounds 3] [--chart docs/performance.svg]

Inputs are made in WORK_DIR on first use: 50 GB, and 44 GB more for the case `huge`. Needs Linux, and the test extra.
DeepSpeed's own scripts are timed if it can be imported, as with PYTHONPATH=.venv/trainers.
"""

import argparse
import compileall
import json
import os
import platform
import shutil
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass, field
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from chart import draw

MAKE = [sys.executable, str(Path(__file__).with_name("make_checkpoint.py"))]
FOLDER = [sys.executable, str(Path(__file__).with_name("make_folder.py"))]
BIN = Path(sys.executable).parent
OURS = str(BIN / "fsdpconv")
PEERS = ("accelerate", "dcp_to_torch", "zero_to_fp32", "ds_to_universal", "torch script")

# A virtual machine hands free pages back to its host, and whoever uses them next pays several times over for it.
TOUCH_MEMORY = """import mmap
memory = mmap.mmap(-1, 5 << 30, mmap.MAP_PRIVATE)
memory.madvise(mmap.MADV_HUGEPAGE)
memory[::4096] = bytes(5 << 18)"""

# No option switches the scan of the values off, so its cost is measured by taking its two kernels away.
WITHOUT_THE_SCAN = """from fsdpconv.cli.main import main
from fsdpconv.tensors import kernels
kernels.has_non_finite, kernels.zero_runs = lambda *_: False, lambda *_: []
main()"""


@dataclass
class Case:
    title: str
    make: str = ""
    arguments: list[str] = field(default_factory=list)
    peers: bool = False
    cold: bool = False
    cast: str | None = None
    source: str | None = None
    """The case whose input this one shares."""


CASES = {
    "dcp": Case("2.2 GB bf16 DCP", peers=True),
    "cast": Case("4.4 GB fp32 columns, to bf16", "--dtype float32 --columns", peers=True, cast="bfloat16"),
    "cast-fp16": Case("4.4 GB fp32 columns, to fp16", "--dtype float32 --columns", cast="float16", source="cast"),
    "dcp-fp16": Case("2.2 GB bf16, to fp16", cast="float16", source="dcp"),
    "zero": Case("2 GB DeepSpeed ZeRO 3", "--format zero --dtype float32 --layers 8"),
    "megatron": Case("2 GB Megatron MoE", "--format megatron --layers 5 --ranks 1"),
    "megatron-ranks": Case("2 GB Megatron rank files, TP 4 and PP 2", "--format mp --layers 20"),
    "chunks": Case("100,000 chunks", "--experts 128 --layers 32 --ranks 8", peers=True),
    "optimizer": Case("2.2 GB beside 4.4 GB of optimizer", "--optimizer"),
    "ranks": Case("2.2 GB DTensor rank files", "--format ranks"),
    "bin": Case("2.2 GB .bin shards", "--format bin"),
    "flat": Case("2.2 GB flat parameters", "--format flat", ["--layout", "{source}/layout.json"]),
    "zero-to-dcp": Case("6 GB ZeRO 3 with moments, to DCP", "--format zero --dtype float32 --layers 8 --optimizer"),
    "huge": Case("22 GB DCP, cold cache", "--layers 247 --distinct 5", cold=True),
}


def measure(command):
    """Seconds and peak resident megabytes."""
    started = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
    errors = process.stderr.read()
    _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - started
    if status:
        sys.exit(f"{command} failed:\n{errors.decode()}")
    return seconds, usage.ru_maxrss * 1024 / 1e6


def set_cache(folders, cold):
    os.sync()
    buffer = bytearray(1 << 20)
    for path in (path for folder in folders for path in folder.rglob("*") if path.is_file()):
        with open(path, "rb", buffering=0) as file:
            if cold:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            while not cold and file.readinto(buffer):
                pass


def fill_cache(path):
    """With a sparse file's zeros. A run that needs all the memory then finds it as on a machine that has been in use.

    Touching it would not do: a virtual machine hands it back during the run, and the later start loses by seconds.
    """
    with open(path, "w+b", buffering=0) as file:
        file.truncate(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
        buffer = bytearray(1 << 20)
        while file.readinto(buffer):
            pass


def remove(path):
    shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)


def race(commands, rounds, inputs, out, cold=False):
    """Run the commands in turn, round after round, so that a slow spell of the machine hits them all."""
    samples = {name: [] for name in commands}
    for number in range(max(rounds.values())):
        for name, command in commands.items():
            if number < rounds[name]:
                remove(out)
                set_cache(inputs, cold)
                if cold:
                    fill_cache(out.with_name("filler"))
                elif out in command and "--dry-run" not in command:
                    subprocess.run([sys.executable, "-c", TOUCH_MEMORY], check=True)
                samples[name].append(measure([str(word) for word in command]))
    remove(out.with_name("filler"))
    return {
        name: {
            "seconds": min(s for s, _ in runs),
            "median": statistics.median(s for s, _ in runs),
            "slowest": max(s for s, _ in runs),
            "megabytes": max(m for _, m in runs),
        }
        for name, runs in samples.items()
        if runs
    }


def rounds_of(commands, options):
    return {name: options.peer_rounds if name in PEERS else options.rounds for name in commands}


def source_of(name, work):
    source = work / (CASES[name].source or name)
    if not source.exists():
        remove(draft := work / "draft")
        subprocess.run([*MAKE, draft, *CASES[name].make.split()], check=True)
        draft.rename(source)
    return source


def run_case(name, options):
    case, source, out = CASES[name], source_of(name, options.work), options.work / "out"
    verb = "to-dcp" if name == "zero-to-dcp" else "to-safetensors"
    ours = [OURS, verb, source, out, "--no-fsync", *(word.format(source=source) for word in case.arguments)]
    commands, inputs = {}, [source]
    ours += ["--dtype", case.cast] if case.cast else []
    if name == "zero" and options.peer_rounds and (deepspeed := find_spec("deepspeed")):
        script = Path(deepspeed.origin).parent / "utils/zero_to_fp32.py"
        commands["zero_to_fp32"] = [sys.executable, "-P", script, source, out, "--safe_serialization"]
    if name == "zero-to-dcp" and options.peer_rounds and (deepspeed := find_spec("deepspeed")):
        script = Path(deepspeed.origin).parent / "checkpoint/ds_to_universal.py"
        folders = ["--input_folder", source / "global_step1", "--output_folder", out]
        commands["ds_to_universal"] = [sys.executable, "-P", script, *folders]
    if case.peers and options.peer_rounds:
        commands["accelerate"] = [BIN / "accelerate", "merge-weights", source, out]
        commands["dcp_to_torch"] = [
            sys.executable,
            "-m",
            "torch.distributed.checkpoint.format_utils",
            "dcp_to_torch",
            source,
            out,
        ]
    if name == "optimizer":
        inputs.append(source_of("dcp", options.work))
        commands["without optimizer"] = [OURS, "to-safetensors", inputs[1], out, "--no-fsync"]
    elif not case.cold:
        commands["cp"] = ["cp", "-r", source, out]
    if name in ("dcp", "cast", "chunks"):
        commands["without the scan"] = [sys.executable, "-c", WITHOUT_THE_SCAN, *ours[1:]]
    if name in ("dcp", "cast", "huge"):
        floor = [sys.executable, Path(__file__).with_name("floor.py"), source, out, *["--cast"] * bool(case.cast)]
        commands["cp and sync"] = ["sh", "-c", 'cp -r "$1" "$2" && sync -f "$2"', "sh", source, out]
        commands["floor, flushed"] = [*floor, "--flush"]
        commands["flushed"] = [word for word in ours if word != "--no-fsync"]
        commands |= {} if case.cold else {"floor": floor, "--dry-run": [*ours, "--dry-run"]}
    if not case.cold:
        commands["fsdpconv"] = ours
    slow = set(commands) if case.cold else PEERS
    rounds = {who: max(1, options.peer_rounds) if who in slow else options.rounds for who in commands}
    results = race(commands, rounds, inputs, out, case.cold)
    subprocess.run([*MAKE, source, *case.make.split(), "--check", out, "--cast", case.cast or ""], check=True)
    remove(out)
    return results


def run_reading(options):
    """The commands that write nothing, and start-up."""
    source, converted = source_of("dcp", options.work), options.work / "converted"
    remove(converted)
    measure([OURS, "to-safetensors", str(source), str(converted)])
    commands = {
        "cp": ["cp", "-r", source, options.work / "out"],
        "check": [OURS, "check", source],
        "diff": [OURS, "diff", source, converted],
        "import torch": [sys.executable, "-c", "import torch"],
        "--dry-run": [OURS, "to-safetensors", source, options.work / "out", "--dry-run"],
        "inspect": [OURS, "inspect", source],
        "--help": [OURS, "--help"],
        "accelerate --help": [BIN / "accelerate", "merge-weights", "--help"],
    }
    results = race(commands, dict.fromkeys(commands, options.rounds), [source, converted], options.work / "out")
    remove(converted)
    return results


def run_average(options):
    """Four copies of one checkpoint, so that the mean can be checked against its values."""
    source, out = source_of("dcp", options.work), options.work / "out"
    copies = [source, *(options.work / f"dcp-copy-{number}" for number in range(3))]
    for copy in copies[1:]:
        if not copy.exists():
            shutil.copytree(source, copy)
    commands = {
        "cat and cp": ["sh", "-c", 'cat "$2"/* "$3"/* "$4"/* "$5"/* > /dev/null; cp -r "$2" "$1"', "sh", out, *copies],
        "torch script": [sys.executable, Path(__file__).with_name("plain_average.py"), out, *copies],
        "fsdpconv": [OURS, "average", *copies, out, "--no-fsync"],
    }
    results = race(commands, rounds_of(commands, options), copies, out)
    subprocess.run([*MAKE, source, "--check", out], check=True)
    for folder in (out, *copies[1:]):
        remove(folder)
    return results


def run_model(options):
    """The 2.2 GB has TinyLlama's sizes, and random values."""
    base, source = options.work / "base", source_of("dcp", options.work)
    shutil.copytree(Path(__file__).parents[1] / "fixtures/example/base-model", base, dirs_exist_ok=True)
    (base / "config.json").unlink()
    commands = {
        "imports": [sys.executable, "-c", "from transformers import AutoTokenizer, LlamaForCausalLM"],
        "check --run": [OURS, "check", source, "--model", base, "--run", "--strict"],
    }
    return race(commands, dict.fromkeys(commands, max(1, options.peer_rounds)), [source], options.work / "out")


def made(folder, command):
    if not folder.exists():
        remove(draft := folder.with_name("draft"))
        subprocess.run([*command, draft], check=True)
        draft.rename(folder)
    return folder


def run_to_dcp(options):
    """The result is converted back, and compared with its source."""
    source, out, back = (
        made(options.work / "llama-22", [*FOLDER, "llama-22"]),
        options.work / "out",
        options.work / "back",
    )
    commands = {
        "cp": ["cp", "-r", source, out],
        "torch script": [sys.executable, Path(__file__).with_name("plain_to_dcp.py"), source, out],
        "fsdpconv": [OURS, "to-dcp", source, out, "--no-fsync"],
    }
    results = race(commands, rounds_of(commands, options), [source], out)
    measure([OURS, "to-safetensors", str(out), str(back), "--no-fsync", "--overwrite"])
    subprocess.run([*FOLDER, "compare", back, source], check=True)
    for each in (out, back):
        remove(each)
    return results


def run_quantized(work, kind, options):
    """Beside `cp` of the plain model, whichever side that is on. The result must be the torch script's, bit for bit."""
    script = [sys.executable, Path(__file__).with_name("plain_quantized.py")]
    direction, method = work.split("-")
    plain, packed, wanted, out = (options.work / name for name in (kind, f"{kind}-{method}", "wanted", "out"))
    made(packed, [*script, f"to-{method}", made(plain, [*FOLDER, kind])])
    source, option = (plain, ["--quantize", method]) if direction == "to" else (packed, ["--dequantize"])
    commands = {
        "cp": ["cp", "-r", plain, out],
        "torch script": [*script, work, source, out],
        "fsdpconv": [OURS, "to-safetensors", source, out, "--no-fsync", *option],
    }
    results = race(commands, rounds_of(commands, options), [plain, packed], out)
    if options.peer_rounds:
        subprocess.run([*script, work, source, wanted], check=True)
        subprocess.run([*FOLDER, "compare", out, wanted], check=True)
    for each in (out, wanted):
        remove(each)
    return results


OTHERS = {
    "to-fp8": ("2.2 GB bf16 to FP8", partial(run_quantized, "to-fp8", "llama-22")),
    "from-fp8": ("1.1 GB FP8 to 1.9 GB bf16", partial(run_quantized, "from-fp8", "llama-19")),
    "to-mxfp4": ("2 GB of gpt-oss's experts to MXFP4", partial(run_quantized, "to-mxfp4", "gpt-oss")),
    "from-mxfp4": ("The same from MXFP4", partial(run_quantized, "from-mxfp4", "gpt-oss")),
    "to-dcp": ("2.2 GB of safetensors to DCP", run_to_dcp),
    "average": ("The mean of four times 2.2 GB", run_average),
    "run": ("Running the 2.2 GB", run_model),
    "reading": ("Reading 2.2 GB, and start-up", run_reading),
}


def show(title, results):
    print(f"\n{title}")
    for name, result in results.items():
        against = ["cp", "cat and cp", "imports", "without optimizer"]
        if name in ("inspect", "--help", "--dry-run"):
            against = ["import torch"]
        elif name in (*PEERS, "without the scan"):
            against = ["fsdpconv"]
        elif "flushed" in name or "sync" in name:
            against = ["cp and sync", "floor, flushed"]
        elif name == "fsdpconv":
            against.append("floor")
        others = [each for each in against if each in results and each != name]
        ratio = "".join(f"{result['seconds'] / results[each]['seconds']:6.2f} x {each}" for each in others)
        spread = f"(median {result['median']:.2f}, at most {result['slowest']:.2f})"
        print(f"  {name:18}{result['seconds']:7.2f} s {spread:30}{result['megabytes']:6.0f} MB {ratio}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("cases", nargs="*", help=f"of {', '.join([*CASES, *OTHERS])} (default: all)")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--peer-rounds", type=int, default=3, help="rounds of the slow peers, and of the case huge")
    parser.add_argument("--chart", type=Path)
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    # pip compiles the peers as it installs them, but not an editable install.
    compileall.compile_dir(Path(find_spec("fsdpconv").origin).parent, quiet=1)
    print(f"{len(os.sched_getaffinity(0))} cores, {platform.platform()}, Python {platform.python_version()}")
    everything = {}
    for name in options.cases or [*CASES, *OTHERS]:
        title = CASES[name].title if name in CASES else OTHERS[name][0]
        everything[title] = run_case(name, options) if name in CASES else OTHERS[name][1](options)
        show(title, everything[title])
    (options.work / "results.json").write_text(json.dumps(everything, indent=1))
    if options.chart:
        drawn = ("cp", "fsdpconv", "accelerate", "dcp_to_torch")
        cases = {title: rows for title, rows in everything.items() if "accelerate" in rows}
        options.chart.write_text(draw({title: {who: rows[who] for who in drawn} for title, rows in cases.items()}))


if __name__ == "__main__":
    main()
