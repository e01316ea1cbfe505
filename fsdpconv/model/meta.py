"""Builds a Hugging Face model on the meta device, which allocates and downloads no weights."""

import json
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from textwrap import shorten
from typing import Any

from fsdpconv import limits
from fsdpconv.errors import Error, UnsupportedError
from fsdpconv.model.classes import config_class_for
from fsdpconv.model.config import Config
from fsdpconv.model.folders import Folder
from fsdpconv.regexes import regex

_COUNT_OF_MODULES = regex(r"\w*(layers?|experts|blocks)|depth")


@contextmanager
def quietly() -> Iterator[None]:
    """transformers has much to say of models that are never going to run."""
    import transformers

    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        transformers.logging.set_verbosity(verbosity)


@contextmanager
def _offline() -> Iterator[None]:
    """Some constructors fetch kernels or a backbone, which a config must not be able to bring about."""
    from unittest.mock import patch

    with patch("huggingface_hub.constants.HF_HUB_OFFLINE", True), patch.dict(os.environ, USE_HUB_KERNELS="NO"):
        yield


@contextmanager
def _parameters_on_meta() -> Iterator[None]:
    """Buffers such as RoPE's frequencies are in no checkpoint, and must be computed."""
    import torch

    def moved(module: Any, name: str, parameter: Any) -> Any:
        is_real = parameter is not None and not parameter.is_meta
        return torch.nn.Parameter(parameter.detach().to("meta"), requires_grad=False) if is_real else parameter

    hook = torch.nn.modules.module.register_module_parameter_registration_hook(moved)
    try:
        yield
    finally:
        hook.remove()


def _prepare_to_run(model: Any) -> None:
    model.float()  # A config's dtype may have reached some parts.
    if hasattr(model, "set_experts_implementation"):  # The others want the whole stack at once.
        model.set_experts_implementation("eager")


def build_model(
    name: str, config: Config, folder: Folder | None, *, trust_remote_code: bool, to_run: bool = False
) -> Any:
    """`folder` is where the config's own code would be. A model that is `to_run` gets real buffers."""
    import torch
    import transformers

    _require_plausible_counts(config.fields, config.origin)
    try:
        with quietly(), _parameters_on_meta() if to_run else torch.device("meta"):
            model = _build(transformers, name, config, folder, trust_remote_code)
            model.tie_weights()
            if to_run:
                _prepare_to_run(model)
            return model
    except (Error, MemoryError):
        raise
    except Exception as error:  # Model code can raise anything.
        raise BuildError(error, config) from error


class BuildError(UnsupportedError):
    """transformers has not built the model."""

    def __init__(self, cause: Exception, config: Config) -> None:
        import transformers

        self.reason = f"{type(cause).__name__}: {shorten(str(cause), 300)}"
        self.is_the_configs_fault = not isinstance(cause, ImportError | OSError | NotImplementedError)
        """And not that of a missing package, a download that was refused, or the meta device."""
        super().__init__(
            f"transformers {transformers.__version__} cannot build the model in {config.origin} ({self.reason}). "
            "Describe it with --layout instead."
        )


def _require_plausible_counts(fields: dict[str, Any], origin: str) -> None:
    """transformers would set about building a billion layers."""
    for name, value in fields.items():
        if isinstance(value, dict):
            _require_plausible_counts(value, origin)
        elif type(value) is int and _COUNT_OF_MODULES.fullmatch(name):
            limits.enforce(value, limits.STACKED, name, f"config.json in {origin}")


def _build(transformers: Any, name: str, config: Config, folder: Folder | None, trust_remote_code: bool) -> Any:
    if not name:
        raise UnsupportedError(f'config.json in {config.origin} names no class. Add "architectures", or use --layout.')
    auto_map = config.fields.get("auto_map") or {}
    custom = [auto for auto, target in auto_map.items() if auto != "AutoConfig" and str(target).endswith(f".{name}")]
    if custom and trust_remote_code and folder:
        settings = transformers.AutoConfig.from_pretrained(str(folder.place), trust_remote_code=True)
        settings.update({key: value for key, value in config.fields.items() if config.original.get(key) != value})
        return getattr(transformers, custom[0]).from_config(settings, trust_remote_code=True)
    # The library's class of the same name may order its parameters otherwise than the code that was trained.
    if custom:
        raise UnsupportedError(
            f"{name} is defined by code in {config.origin} (auto_map). If you trust that code, pass "
            "--trust-remote-code to run it; otherwise describe the model with --layout."
        )
    kind = getattr(transformers, name)
    if transformers.PreTrainedModel not in getattr(kind, "__mro__", ()):
        raise TypeError(f"{name} is no model class")
    with _offline():
        return kind(config_of(kind, inert(config.fields)))


def build_diffusers_model(name: str, config: Config) -> Any:
    """None if the installed diffusers has no such class, or cannot build it."""
    import diffusers
    import torch

    verbosity = diffusers.logging.get_verbosity()
    diffusers.logging.set_verbosity_error()
    try:
        with warnings.catch_warnings(action="ignore"), _offline():
            kind = getattr(diffusers, name)
            with torch.device("meta"):
                return kind.from_config(inert(config.fields)) if issubclass(kind, diffusers.ModelMixin) else None
    except Exception:  # Model code can raise anything.
        return None
    finally:
        diffusers.logging.set_verbosity(verbosity)


def config_of(kind: Any, fields: dict[str, Any]) -> Any:
    """The class's config object for the fields of a config.json, in which transformers 5 has tagged infinity."""
    from transformers import CONFIG_MAPPING

    untagged = json.loads(json.dumps(fields), object_hook=_untagged)
    config_class = config_class_for(kind, fields.get("model_type"))
    # transformers finds a model's published form by its type. Kimi K2 has DeepSeek's class under a type of its own.
    if isinstance(untagged.get("model_type"), str) and untagged["model_type"] not in CONFIG_MAPPING:
        del untagged["model_type"]
    return config_class.from_dict(untagged)


def _untagged(fields: dict[str, Any]) -> Any:
    return float(fields["__float__"]) if fields.keys() == {"__float__"} else fields


def inert(fields: dict[str, Any]) -> dict[str, Any]:
    """Without the fields that choose kernels or name other repositories. They could fetch code, and add no tensor."""
    return {
        key: inert(value) if isinstance(value, dict) else value
        for key, value in fields.items()
        if not any(
            word in key
            for word in ("_implementation", "kernel_config", "auto_map", "trust_remote", "quantization_config")
        )
    }
