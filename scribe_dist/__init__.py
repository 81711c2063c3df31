"""Distributed, out-of-core Bayesian inference for single-cell RNA-seq atlases."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from scribe_dist.errors import InputError

if TYPE_CHECKING:
    from scribe_dist.api.factorizing import factorize
    from scribe_dist.api.fitting import Fit, fit, fit_zarr
    from scribe_dist.api.loading import load
    from scribe_dist.api.programs import Programs
    from scribe_dist.api.surveying import Survey, survey
    from scribe_dist.api.transforming import Transformed
    from scribe_dist.simulation.anchored import simulate
    from scribe_dist.simulation.programs import simulate_programs

__version__ = "0.1.0"
__all__ = [
    "Fit",
    "InputError",
    "Programs",
    "Survey",
    "Transformed",
    "factorize",
    "fit",
    "fit_zarr",
    "load",
    "simulate",
    "simulate_programs",
    "survey",
]

# Imported on first use, so that `--help` is instant and a scheduler never loads JAX.
_HOMES = {
    "factorize": "api.factorizing",
    "fit": "api.fitting",
    "fit_zarr": "api.fitting",
    "Fit": "api.fitting",
    "load": "api.loading",
    "Programs": "api.programs",
    "survey": "api.surveying",
    "Survey": "api.surveying",
    "Transformed": "api.transforming",
    "simulate": "simulation.anchored",
    "simulate_programs": "simulation.programs",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
