"""The options of `fit`."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from scribe_dist.anchors.choosing import chosen_cells
from scribe_dist.api.options import Options
from scribe_dist.api.strata import Strata, StrataOptions
from scribe_dist.atlas.source import Atlas
from scribe_dist.errors import InputError, check_flag, check_number
from scribe_dist.models.nb.design import Design
from scribe_dist.prior_options import KEYS, PriorOptions

DEFAULT_ANCHOR_SIGMA = 0.3


@dataclass(frozen=True, kw_only=True)
class FitOptions(StrataOptions):
    expression_anchor: bool = False
    expression_anchor_sigma: float = DEFAULT_ANCHOR_SIGMA
    parameterization: str = "mean_odds"
    zero_inflation: bool = False
    overdispersion: str = "none"
    capture_scaling_prior: str = "none"

    PRIORS = Options.PRIORS | set(KEYS)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_flag("expression_anchor", self.expression_anchor)
        check_number("expression_anchor_sigma", self.expression_anchor_sigma, 1e-3, 10)
        if self.expression_anchor_sigma != DEFAULT_ANCHOR_SIGMA and not self.expression_anchor:
            raise InputError("expression_anchor_sigma needs expression_anchor=True.")
        is_fixed = not self.variable_capture or (self.scale.eta_capture or (0, 1))[1] == 0
        if self.laws.capture_scaling and is_fixed:
            raise InputError(
                "capture_scaling_prior moves the cells' capture, which is fixed here. It needs "
                "variable_capture=True, and an sd above 0 in eta_capture."
            )

    def check(self, atlas: Atlas) -> None:
        if self.label_columns:
            Strata.of(atlas, self, np.flatnonzero(chosen_cells(atlas, self.cells)))

    @property
    def laws(self) -> PriorOptions:
        given = self.priors or {}
        return PriorOptions(
            {key: given[key] for key in KEYS if given.get(key) is not None},
            self.zero_inflation,
            self.overdispersion,
            self.dataset_key is not None,
            self.capture_scaling_prior,
            self.parameterization,
        )

    def design(self, strata: Strata) -> Design:
        laws = self.laws
        return Design(
            laws.odds_ratio,
            laws.gate,
            laws.omega,
            laws.mean_expression,
            laws.capture_scaling,
            laws.canonical,
            self.expression_anchor_sigma if self.expression_anchor else None,
            strata.group_s,
            strata.dataset_s,
        )

    def record(self) -> dict[str, Any]:
        record = super().record()
        record["priors"] |= self.laws.families
        return record | {
            "expression_anchor": bool(self.expression_anchor),
            "expression_anchor_sigma": float(self.expression_anchor_sigma),
            "parameterization": self.parameterization,
            "zero_inflation": bool(self.zero_inflation),
            "overdispersion": self.overdispersion,
            "capture_scaling_prior": self.capture_scaling_prior,
        }
