"""The options of `factorize`."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from scribe_dist.anchors.choosing import as_list
from scribe_dist.api.covariates import CovariateOptions
from scribe_dist.api.options import Options
from scribe_dist.errors import InputError, check_integer, check_number
from scribe_dist.models.poisson.factors import Prior
from scribe_dist.models.poisson.genes import Priors

MOST_PROGRAMS, MOST_PROGRAMS_IN_ALL = 200, 5_000
DEFAULT_SHAPES = {"theta": 0.5, "beta": 1.0, "multiplier": 4.0}
SHAPES, RATES = (0.05, 1e4), (1e-9, 1e9)


@dataclass(frozen=True, kw_only=True)
class FactorOptions(CovariateOptions):
    n_programs: Any
    restarts: int = 1
    tolerance: float | None = None
    max_passes: int = 300

    PRIORS = Options.PRIORS | set(DEFAULT_SHAPES)
    WITHOUT = frozenset({"variable_capture"})

    def __post_init__(self) -> None:
        super().__post_init__()
        for each in as_list(self.n_programs) or [self.n_programs]:
            check_integer("n_programs", each, 1)
            check_number("n_programs", each, 1, MOST_PROGRAMS)
        check_integer("restarts", self.restarts, 1)
        check_integer("max_passes", self.max_passes, 1)
        if (in_all := sum(self.sizes) * self.restarts) > MOST_PROGRAMS_IN_ALL:
            raise InputError(
                f"That is {in_all:,} programs over all runs, and the limit is "
                f"{MOST_PROGRAMS_IN_ALL:,}. Choose fewer values of n_programs, or fewer restarts."
            )
        if self.tolerance is not None:
            check_number("tolerance", self.tolerance, 1e-8, 1)
        if self.scale.eta_capture and not self.uses_scale:
            raise InputError('eta_capture is a prior on capture: it needs exposure="capture".')
        if "multiplier" in (self.priors or {}) and self.dataset_key is None:
            raise InputError("The prior on the multipliers needs dataset_key.")
        theta, beta, _ = self.factor_priors
        if not (theta.varies or beta.varies):
            mean = theta.shape / theta.rate * beta.shape / beta.rate
            check_number("The priors' mean count, theta's shape / rate times beta's,", mean, *RATES)

    @property
    def sizes(self) -> list[int]:
        return sorted(set(map(int, as_list(self.n_programs))))

    @property
    def is_sweep(self) -> bool:
        return np.ndim(self.n_programs) > 0 or self.restarts > 1

    @property
    def factor_priors(self) -> Priors:
        given = DEFAULT_SHAPES | {k: v for k, v in (self.priors or {}).items() if v is not None}
        check_number('priors["multiplier"], a shape,', shape := given["multiplier"], *SHAPES)
        theta, beta = (gamma_prior(name, given[name]) for name in ("theta", "beta"))
        return Priors(theta, beta, Prior(float(shape), float(shape), False))

    def record(self) -> dict[str, Any]:
        record, priors = super().record(), self.factor_priors
        for name, prior in [("theta", priors.theta), ("beta", priors.beta)]:
            record["priors"][name] = [prior.shape, None if prior.varies else prior.rate]
        record["priors"]["multiplier"] = priors.multiplier.shape if self.dataset_key else None
        return record | {
            "n_programs": self.sizes if np.ndim(self.n_programs) else self.sizes[0],
            "restarts": int(self.restarts),
            "tolerance": self.tolerance and float(self.tolerance),
            "max_passes": int(self.max_passes),
        }


def gamma_prior(name: str, given: Any) -> Prior:
    """From (shape, rate), or from a shape alone, which leaves the rate to vary."""
    if len(values := as_list(given)) not in (1, 2):
        raise InputError(f'priors["{name}"] must be (shape, rate), or a shape, not {given!r}.')
    shape, rate = values if len(values) == 2 else (values[0], None)
    check_number(f'The shape of priors["{name}"]', shape, *SHAPES)
    if rate is not None:
        check_number(f'The rate of priors["{name}"]', rate, *RATES)
    return Prior(float(shape), float(rate or 0), rate is None)
