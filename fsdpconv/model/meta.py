"""Builds a Hugging Face model on the meta device, which allocates and downloads no weights."""

import warnings
from typing import Any

from fsdpconv.errors import Error, UnsupportedError, missing_extra
from fsdpconv.model.config import Config
from fsdpconv.model.side_files import Folder


def build_model(config: Config, folder: Folder, *, trust_remote_code: bool) -> Any:
    try:
        import transformers
    except ImportError as error:
        raise missing_extra(
            "transformers", "Building the model from config.json (--layout can replace that)"
        ) from error
    import torch

    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        with warnings.catch_warnings(action="ignore"), torch.device("meta"):
            model = _build(transformers, config, folder, trust_remote_code)
            model.tie_weights()
            return model
    except Error:
        raise
    except Exception as error:  # Model code can raise anything.
        raise UnsupportedError(
            f"transformers {transformers.__version__} cannot build the model in {config.origin} "
            f"({type(error).__name__}: {str(error)[:200]}). Describe it with --layout instead."
        ) from error
    finally:
        transformers.logging.set_verbosity(verbosity)


def _build(transformers: Any, config: Config, folder: Folder, trust_remote_code: bool) -> Any:
    if not config.architectures:
        raise UnsupportedError(f'config.json in {config.origin} names no class. Add "architectures", or use --layout.')
    name = config.architectures[0].removeprefix("FSDP")
    auto_map = config.fields.get("auto_map") or {}
    custom = [auto for auto, target in auto_map.items() if auto != "AutoConfig" and str(target).endswith(f".{name}")]
    if custom and trust_remote_code:
        settings = transformers.AutoConfig.from_pretrained(str(folder.place), trust_remote_code=True)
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
    # Fields that choose kernels, or name other repositories, could fetch code and do not change the parameters.
    return kind(kind.config_class.from_dict(_inert(config.original)))


def _inert(fields: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _inert(value) if isinstance(value, dict) else value
        for key, value in fields.items()
        if not any(
            word in key
            for word in ("_implementation", "kernel_config", "auto_map", "trust_remote", "quantization_config")
        )
    }
