"""Distributed, out-of-core Bayesian inference for single-cell RNA-seq atlases."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from scribe_dist.errors import InputError

if TYPE_CHECKING:
    from scribe_dist.api.fitting import fit, fit_zarr
    from scribe_dist.api.surveying import survey
    from scribe_dist.results.result import Fit, Survey, load
    from scribe_dist.simulation import simulate

__version__ = "0.1.0"
__all__ = ["Fit", "InputError", "Survey", "fit", "fit_zarr", "load", "simulate", "survey"]

# Imported on first use, so that `--help` is instant and a scheduler never loads JAX.
_HOMES = {
    "fit": "api.fitting",
    "fit_zarr": "api.fitting",
    "survey": "api.surveying",
    "Fit": "results.result",
    "Survey": "results.result",
    "load": "results.result",
    "simulate": "simulation",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
