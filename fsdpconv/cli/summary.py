"""What a conversion prints at its end."""

from collections import Counter, defaultdict

from fsdpconv.api.conversion import Conversion
from fsdpconv.cli.output import say, say_json, say_notes, table
from fsdpconv.text import number_ranges, plural, size, some


def report(result: Conversion, as_json: bool) -> None:
    if as_json:
        say_json(result)
        return
    if result.steps:
        _say_steps(result)
        return
    say(f"Read {result.source} ({result.format}{f', key {result.key}' if result.key else ''}).")
    say_notes(result.notes)
    origins = defaultdict(list)
    for file in result.files:
        if file.origin:
            origins[file.origin].append(file.name)
    for origin, names in origins.items():
        say(f"From {origin}: {some(names, 12)}.")
    for change in result.config_changes:
        say(change, label="config.json")
    _say_outcome(result)
    if result.verdict:
        say(result.verdict)


def _say_steps(result: Conversion) -> None:
    say_notes(result.notes)
    for change in result.config_changes:
        say(change, label="config.json")
    for step in result.steps:
        done = f"{'would write' if result.dry_run else 'wrote'} {step.output}"
        say(f"Step {step.step}: {done if step.status == 'converted' else step.status}. {step.message}".rstrip())
    counts = Counter(step.status for step in result.steps)
    say(f"{plural(len(result.steps), 'step')}: {', '.join(f'{count} {status}' for status, count in counts.items())}.")


def _say_outcome(result: Conversion) -> None:
    shards = [file for file in result.files if file.tensors]
    contents = f"{plural(result.tensors, 'tensor')} ({plural(result.parameters, 'parameter')}, {size(result.bytes)})"
    if result.dry_run:
        say(f"Would write {contents} to {result.output}:")
        table(
            ((f.name, size(f.bytes), plural(f.tensors, "tensor") if f.tensors else "") for f in result.files), right=[1]
        )
    elif result.complete:
        files = f" in {len(shards)} shards" if len(shards) > 1 else ""
        say(f"Wrote {contents}{files} to {result.output} in {result.seconds:.1f} s.")
    else:
        say(f"This worker's part is done. {_still_to_come(result)}")


def _still_to_come(result: Conversion) -> str:
    awaited = result.awaited_parts
    if not awaited:
        return f"Another worker is putting {result.output} in place."
    parts = f"part {awaited[0]}" if len(awaited) == 1 else f"parts {number_ranges(awaited)}"
    return f"{result.output} is not complete: it awaits {parts}, and appears when the last worker finishes."
