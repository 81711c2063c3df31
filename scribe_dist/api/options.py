"""The options of every entry point, checked before any work starts."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from distributed import Client

from scribe_dist.anchors import suitability
from scribe_dist.anchors.cells import TOTALS_COLUMNS
from scribe_dist.anchors.choosing import as_list, spelling
from scribe_dist.anchors.missing import AUTO, MISSING_GENES
from scribe_dist.anchors.organism import ORGANISMS, organism_named
from scribe_dist.anchors.total import SUSPENSION, ScaleOptions
from scribe_dist.atlas.formats.contract import Wanted
from scribe_dist.atlas.source import Atlas
from scribe_dist.errors import InputError, check_choice, check_flag, check_integer, check_number

LEAST_SIGMA = 1e-8


@dataclass(frozen=True, kw_only=True)
class Options:
    variable_capture: bool = True
    priors: Mapping[str, Any] | None = None
    layer: str | None = None
    cells: Any = None
    genes: Any = None
    min_counts: int | None = None
    missing_genes: str = AUTO
    measured: tuple[str, pd.DataFrame | str] | None = None
    storage_options: Mapping[str, Any] | None = dataclasses.field(default=None, repr=False)
    client: Client | str | None = None
    out: str | os.PathLike[str] | None = None
    overwrite: bool = False
    seed: int = 0
    progress: bool = True

    PRIORS = frozenset({"organism", "eta_capture"})
    WITHOUT = frozenset[str]()
    """Those that mean nothing to a subclass."""
    FITS_POOLED_GENE = True

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Self:
        for name in given:
            names = [field.name for field in dataclasses.fields(cls)]
            if name in cls.PRIORS and name not in names:
                raise InputError(f"Pass {name} as priors={{{name!r}: {given[name]!r}}}.")
            check_choice("option", name, [each for each in names if each not in cls.WITHOUT])
        return cls(**given)

    def __post_init__(self) -> None:
        for name in ("variable_capture", "overwrite", "progress"):
            check_flag(name, getattr(self, name))
        check_integer("seed", self.seed, 0)
        if self.min_counts is not None:
            check_integer("min_counts", self.min_counts, 1)
        check_choice("missing_genes", self.missing_genes, MISSING_GENES)
        if not isinstance(self.layer, str | None):
            raise InputError(f"layer must be a name or a path in the file, not {self.layer!r}.")
        if isinstance(self.genes, Mapping):
            raise InputError("`genes` must be a boolean mask or a list of names.")
        match self.measured:
            case None | (str(), str() | pd.DataFrame()):
                pass
            case _:
                raise InputError(
                    "measured must be (the obs column of datasets, a DataFrame of datasets x genes "
                    "or a key of varm)."
                )
        if not isinstance(self.storage_options, Mapping | None):
            raise InputError('storage_options must be a dict, such as {"anon": True}.')
        if not isinstance(self.priors, Mapping | None):
            raise InputError('priors must be a dict, such as {"organism": "human"}.')
        for key in self.priors or ():
            check_choice("key of priors", key, sorted(self.PRIORS))
        if self.scale.eta_capture and not self.variable_capture:
            raise InputError("eta_capture is a prior on capture: it needs variable_capture=True.")

    def check(self, atlas: Atlas) -> None:
        """Refuse what cannot suit these files, before their counts are read."""

    @property
    def uses_scale(self) -> bool:
        return True

    @property
    def label_columns(self) -> list[str]:
        """Of obs. A cell without a value in one is excluded."""
        return []

    @property
    def columns(self) -> list[str]:
        """All that a subclass reads of obs."""
        return self.label_columns

    @property
    def wanted(self) -> Wanted:
        """What these options need of each file's tables."""
        datasets, mask = self.measured or (None, None)
        obs = {
            *TOTALS_COLUMNS,
            *suitability.COLUMNS,
            SUSPENSION,
            *self._conditions,
            *self.columns,
            *filter(None, [datasets]),
        }
        return Wanted(obs, mask if isinstance(mask, str) else None)

    @property
    def _conditions(self) -> Mapping[str, Any]:
        return self.cells if isinstance(self.cells, Mapping) else {}

    @property
    def scale(self) -> ScaleOptions:
        organism, eta_capture = map((self.priors or {}).get, ("organism", "eta_capture"))
        if organism is not None:
            organism = organism_named(str(organism)) or organism
            check_choice("organism", organism, ORGANISMS)
        return ScaleOptions(bool(self.variable_capture), organism, _log_total_and_sd(eta_capture))

    def record(self) -> dict[str, Any]:
        """Those that shape the result, as JSON. No address or path is among them."""
        variable_capture, organism, eta_capture = self.scale
        return {
            "variable_capture": variable_capture,
            "priors": {"organism": organism, "eta_capture": eta_capture and list(eta_capture)},
            # A mask or a list of names shows in `excluded`.
            "cells": {
                name: list(map(spelling, as_list(v))) for name, v in self._conditions.items()
            },
            "missing_genes": self.missing_genes,
            "measured": self.measured and self.measured[0],
            "min_counts": self.min_counts and int(self.min_counts),
            "seed": int(self.seed),
        }


def _log_total_and_sd(given: Any) -> tuple[float, float] | None:
    if given is None:
        return None
    if not isinstance(given, Sequence | np.ndarray) or np.shape(given) != (2,):
        raise InputError(f"eta_capture must be (log of the total mRNA, its sd), not {given!r}.")
    check_number("eta_capture's first value, the natural log of the total mRNA,", given[0], 0, 25)
    check_number("eta_capture's second value, the sd of that log,", given[1], 0, 5)
    return float(given[0]), float(given[1]) if given[1] >= LEAST_SIGMA else 0.0
