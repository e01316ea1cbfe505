"""The kinds of `--layout`: JSON, a reference state dict, or a factory in the user's own code."""

import importlib
import os
import runpy
import sys
from contextlib import redirect_stdout
from typing import Any

from fsdpconv.containers.safetensors_file import has_safetensors_magic
from fsdpconv.containers.torch_file import has_torch_magic
from fsdpconv.errors import Error, SourceError, UnsupportedError
from fsdpconv.flat.layout import Entry, FlatLayout
from fsdpconv.notes import Notes
from fsdpconv.readers.finding.locate import locate
from fsdpconv.readers.subtrees import select_weights
from fsdpconv.readers.wrappers import unwrapped
from fsdpconv.regexes import regex
from fsdpconv.storage.base import Place
from fsdpconv.storage.open_files import OpenFiles
from fsdpconv.tensors.stored import storage_key

_FACTORY = regex(r"(.+\.py|[\w.]+):([\w.]+)")


def load_layout(specification: str, open_files: OpenFiles) -> FlatLayout:
    place = open_files.place(specification)
    if place.is_file():
        file = place.open()
        file.refuse_lfs_pointer()
        if has_safetensors_magic(file):
            raise UnsupportedError(
                f"--layout {place} is a safetensors file, which sorts its tensors and so forgets their order. "
                "Use torch.save(model.state_dict(), ...), a factory, or JSON."
            )
        if has_torch_magic(file):
            return _reference(place)
        if place.name.endswith(".py"):
            raise SourceError(f"--layout {place} needs the function that builds the model, as in {place}:build.")
        return FlatLayout.from_json(file.read_json(), str(place))
    if match := _FACTORY.fullmatch(specification):
        return _factory(match[1], match[2], specification)
    raise SourceError(f"--layout {specification} is not a file, nor a factory such as model.py:build.")


def _reference(place: Place) -> FlatLayout:
    notes = Notes(quiet=True)
    checkpoint = locate([place], notes).read()
    if not checkpoint.ordered or checkpoint.files > 1:
        raise UnsupportedError(f"--layout {place} is one of several files. A reference must be one whole state dict.")
    first_names: dict[object, str] = {}
    entries = []
    for name, tensor in unwrapped(select_weights(checkpoint, place, notes).named()).items():
        tensor.spot_check()
        first = first_names.setdefault(storage_key(tensor), name)
        # Buffers are not marked in a state dict. They show by being stored whole in the checkpoint.
        entries.append(Entry(name, tensor.shape, tied_to=None if first == name else first))
    return FlatLayout(entries, str(place))


def _factory(where: str, attribute: str, origin: str) -> FlatLayout:
    import torch

    where = os.path.expanduser(where)
    folder = os.path.dirname(os.path.abspath(where)) if where.endswith(".py") else os.getcwd()
    # The user's code may lie inside the checkpoint's folder, which must not gain a __pycache__.
    wrote_bytecode, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    sys.path.insert(0, folder)
    try:
        with redirect_stdout(sys.stderr):
            first, *rest = attribute.split(".")
            names = runpy.run_path(where) if where.endswith(".py") else vars(importlib.import_module(where))
            if first not in names:
                raise SourceError(f"--layout {origin}: {where} defines no {first}.")
            factory: Any = names[first]
            for step in rest:
                factory = getattr(factory, step)
            try:
                with torch.device("meta"):
                    module = factory()
            except (NotImplementedError, RuntimeError):  # Some constructors read values.
                module = factory()
        if not isinstance(module, torch.nn.Module):
            raise SourceError(f"--layout {origin} returned a {type(module).__name__}, where a torch module is needed.")
        return FlatLayout.of_module(module, origin)
    except Error:
        raise
    except Exception as error:  # The user's code can raise anything.
        raise SourceError(f"--layout {origin} failed: {type(error).__name__}: {error}") from error
    finally:
        sys.path.remove(folder)
        sys.dont_write_bytecode = wrote_bytecode
