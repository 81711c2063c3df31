"""The options that choose among the anchored count models, to fit them or to draw from them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from scribe_dist.errors import InputError, check_choice, check_flag

FAMILIES = "gaussian", "horseshoe", "neg"
PARAMETERIZATIONS = "mean_odds", "mean_prob", "canonical"
KEYS = "odds_ratio", "zero_inflation", "overdispersion", "mean_expression"


@dataclass(frozen=True)
class PriorOptions:
    """Each property names a layer's family, and is None where the model lacks that layer."""

    priors: Mapping[str, Any]
    zero_inflation: bool
    overdispersion: str
    has_datasets: bool
    capture_scaling_prior: str
    parameterization: str

    def __post_init__(self) -> None:
        check_flag("zero_inflation", self.zero_inflation)
        check_choice("overdispersion", self.overdispersion, ("none", "bnb"))
        check_choice("parameterization", self.parameterization, PARAMETERIZATIONS)
        check_choice("capture_scaling_prior", self.capture_scaling_prior, ("none", *FAMILIES))
        for key, family in self.priors.items():
            check_choice("key of priors", key, KEYS)
            check_choice(f"{key} prior", family, FAMILIES + ("shared",) * (key == "odds_ratio"))
        datasets = "datasets (dataset_key, or n_datasets in a simulation)"
        for key, family, needs in [
            ("zero_inflation", self.gate, "zero_inflation=True"),
            ("overdispersion", self.omega, 'overdispersion="bnb"'),
            ("mean_expression", self.mean_expression, datasets),
        ]:
            if key in self.priors and not family:
                raise InputError(f'priors["{key}"] needs {needs}.')
        if self.capture_scaling and not self.has_datasets:
            raise InputError(f"capture_scaling_prior needs {datasets}.")

    @property
    def odds_ratio(self) -> str:
        return self.priors.get("odds_ratio", "gaussian")

    @property
    def gate(self) -> str | None:
        return self.priors.get("zero_inflation", "gaussian") if self.zero_inflation else None

    @property
    def omega(self) -> str | None:
        return (
            self.priors.get("overdispersion", "horseshoe") if self.overdispersion == "bnb" else None
        )

    @property
    def mean_expression(self) -> str | None:
        return self.priors.get("mean_expression", "gaussian") if self.has_datasets else None

    @property
    def capture_scaling(self) -> str | None:
        return None if self.capture_scaling_prior == "none" else self.capture_scaling_prior

    @property
    def canonical(self) -> bool:
        return self.parameterization == "canonical"

    @property
    def families(self) -> dict[str, str | None]:
        """By their keys in `priors`."""
        return dict(
            zip(KEYS, (self.odds_ratio, self.gate, self.omega, self.mean_expression), strict=True)
        )
