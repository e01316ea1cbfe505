"""Redraw docs/terminal.svg from what the README's example prints in a terminal 80 columns wide."""

import contextlib
import html
import os
import pty
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
COMMANDS = ("inspect checkpoint-100", "to-safetensors checkpoint-100 out --model base-model --dtype bf16")


def on_terminal(command, folder):
    leader, follower = pty.openpty()
    words, said = [sys.executable, "-m", "fsdpconv", *command.split()], b""
    environment = os.environ | {"COLUMNS": "80", "NO_COLOR": "1"}
    with subprocess.Popen(words, cwd=folder, env=environment, stdout=follower, stderr=follower):
        os.close(follower)
        with contextlib.suppress(OSError):
            while block := os.read(leader, 4096):
                said += block
    return [f"$ fsdpconv {command}", *said.decode().splitlines(), ""]


with tempfile.TemporaryDirectory() as scratch:
    example = shutil.copytree(ROOT / "fixtures" / "example", Path(scratch, "example"))
    lines = [line for command in COMMANDS for line in on_terminal(command, example)]
rows = [
    f'<text x="14" y="{26 + 17 * number}" fill="{"#7ee787" if line.startswith("$") else "#e6edf3"}">'
    f"{html.escape(line).replace(' ', '&#160;')}</text>"
    for number, line in enumerate(lines)
]
head = f'<svg xmlns="http://www.w3.org/2000/svg" width="670" height="{17 * len(lines) + 8}" font-size="13" '
head += 'font-family="Menlo, Consolas, DejaVu Sans Mono, monospace">'
background = '<rect width="100%" height="100%" rx="6" fill="#0d1117"/>'
(ROOT / "docs" / "terminal.svg").write_text("\n".join([head, background, *rows, "</svg>\n"]))
print("\n".join(lines))
