"""Two models in one state dict: a policy beside its reference model, or a student beside its teacher."""

import re
from collections.abc import Iterable

from fsdpconv.codes import Code
from fsdpconv.errors import AmbiguousError
from fsdpconv.fit.fit import Fit
from fsdpconv.names.templates import folded

_UNTRAINED = re.compile(r"teach|ref|ema|target|frozen", re.IGNORECASE)


def refuse_twins(fit: Fit) -> None:
    """The one that fits best need not be the trained one, so any layer of a second model is enough."""
    prefix = fit.spelling.prefix
    layers = [name for name in prefix.outside if "#" in folded(name)]
    for other in fit.spelling.vocabulary.likely_wrappers(layers) if prefix.removed else ():
        if other and not f"{prefix.removed}.".startswith(f"{other}."):
            raise several_models([prefix.removed, other])


def several_models(prefixes: Iterable[str]) -> AmbiguousError:
    first, second, *_ = sorted(prefixes, key=lambda prefix: _UNTRAINED.search(prefix) is not None)
    return AmbiguousError(
        f"The checkpoint holds a model under '{first}.' and another under '{second}.'. Choose one, as with "
        f"--include '{first}.*', or keep both with --names stored.",
        Code.SEVERAL_MODELS,
    )
