"""Lists what the installed fsdpconv offers. It uses only the public interface, so it works on any release."""

import dataclasses
import inspect
import json
import re
import subprocess
import sys

import fsdpconv

COMMANDS = ("to-safetensors", "inspect", "check", "diff", "to-torch", "push", "average")


def _python_members(thing):
    if inspect.isfunction(thing):
        for place, parameter in enumerate(inspect.signature(thing).parameters.values()):
            positional = parameter.kind is parameter.POSITIONAL_OR_KEYWORD
            yield f"{parameter.name} at {place}" if positional else f"{parameter.name}={parameter.default!r}"
    elif dataclasses.is_dataclass(thing):
        yield from (field.name for field in dataclasses.fields(thing))
    elif hasattr(thing, "__optional_keys__"):
        yield from thing.__optional_keys__
    elif isinstance(thing, type):
        yield from (member for member in vars(thing) if not member.startswith("_"))
        yield from (f"is {base.__name__}" for base in thing.__mro__ if base.__module__.startswith("fsdpconv"))


def _json_fields(value, path=""):
    yield path
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _json_fields(inner, f"{path}.{key}")
    elif isinstance(value, list):
        for inner in value:
            yield from _json_fields(inner, path)


def _run(*words):
    return subprocess.run([sys.executable, "-m", "fsdpconv", *map(str, words)], capture_output=True, text=True)


def offered(fixtures):
    """One line for each name, argument, flag, exit status and JSON field. Writes into the working directory."""
    lines = set()
    for name in fsdpconv.__all__:
        lines |= {f"fsdpconv.{name}: {member}" for member in ("exists", *_python_members(getattr(fsdpconv, name)))}
    for command in COMMANDS:
        lines |= {
            f"{command} {flag}" for flag in re.findall(r"^ +(--[a-z0-9-]+)", _run(command, "--help").stdout, re.M)
        }
    source, base = fixtures / "example/checkpoint-100", fixtures / "example/base-model"
    runs = {
        "to-safetensors": ("to-safetensors", source, "listed", "--model", base),
        "to-torch": ("to-torch", source, "listed.pt"),
        "inspect": ("inspect", fixtures / "cases/flat-111-gpt2-tied/ckpt"),
        "check": ("check", fixtures / "cases/check-zeroed-shards/ckpt"),
        "diff": ("diff", source, "listed"),
        "push": ("push", "listed", "owner/name", "--dry-run"),
        "refusal": ("inspect", "absent"),
        "misuse": ("inspect", source, "--names", "mine"),
    }
    for label, words in runs.items():
        done = _run(*words, "--json")
        lines |= {f"{label} exits {done.returncode} with {field}" for field in _json_fields(json.loads(done.stdout))}
    return sorted(lines)
