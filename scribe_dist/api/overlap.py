"""What a new source has of a result's genes."""

from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
import xarray as xr

from scribe_dist.anchors.choosing import NOT_CHOSEN
from scribe_dist.anchors.coverage import Coverage
from scribe_dist.anchors.missing import UNMEASURED
from scribe_dist.api.record import Census
from scribe_dist.atlas.alignment import LEAST_OVERLAP, match
from scribe_dist.atlas.files import described_genes
from scribe_dist.atlas.intake import DROPPED
from scribe_dist.atlas.view import View
from scribe_dist.engine.population import Population
from scribe_dist.errors import InputError
from scribe_dist.results.variables import table


class Overlap(NamedTuple):
    view: View
    """From the source's genes to the fitted ones."""
    measured_pg: np.ndarray
    share_p: np.ndarray
    """A panel's counts, over those that the fit's source would have given the same cell."""
    genes: xr.Dataset
    facts: dict[str, Any]

    @classmethod
    def of(
        cls, genes: xr.Dataset, weight_g: np.ndarray, census: Census, lacking_are_zero: bool
    ) -> Self:
        """`weight` is each gene's share of a fitted cell's counts, and above 0 if it was fitted."""
        var, is_fitted_g, statistics = census.atlas.var, weight_g > 0, census.population.statistics
        labels = {name: genes[name].values for name in ("gene_id", "symbol") if name in genes}
        known = pd.DataFrame(labels, genes.indexes["gene"])
        known = described_genes(known, np.full(len(known), "", object))
        place_g, key = match(known, var)
        is_listed_g, is_used_g = place_g >= 0, census.gene_exclusions == ""
        is_matched_g = is_listed_g & is_used_g & is_fitted_g[place_g]
        if is_matched_g.sum() < LEAST_OVERLAP * min(census.chosen_g.sum(), is_fitted_g.sum()):
            raise InputError(
                f"Only {is_matched_g.sum():,} genes of {census.atlas.name} are among the "
                f"{is_fitted_g.sum():,} that were fitted. Its genes begin with "
                f"{list(var.index[:2])}, and the result's with {list(known.index[:2])}. Give them "
                "one kind of identifier."
            )

        def among_fitted(own_pg: np.ndarray) -> np.ndarray:
            known_pg = np.full((len(own_pg), len(known)), lacking_are_zero)
            known_pg[:, place_g[is_listed_g]] = own_pg[:, is_listed_g]
            return known_pg

        present_pg, weight_g = (
            among_fitted(statistics.coverage.measured_pg),
            np.nan_to_num(weight_g),
        )
        share_p = present_pg @ weight_g
        # The other genes' part is known if the result names them. Else the source's own tells it.
        if (was_cut_g := genes["excluded"].values == NOT_CHOSEN).any():
            share_p += max(1 - weight_g.sum(), 0) * present_pg[:, was_cut_g].mean(axis=1)
        else:
            total_g = statistics.total_counts_g
            share_p *= total_g.sum() / max(total_g[is_listed_g & is_fitted_g[place_g]].sum(), 1)

        measured_pg = among_fitted(statistics.coverage.measured_pg & is_used_g)[:, is_fitted_g]
        is_measured_g, weight_g = measured_pg.any(axis=0), weight_g[is_fitted_g]
        reason_g = np.where(is_measured_g, "", UNMEASURED).astype(object)
        return cls(
            View(
                len(weight_g), np.where(is_matched_g, np.cumsum(is_fitted_g)[place_g] - 1, DROPPED)
            ),
            measured_pg,
            share_p.clip(1e-12),
            table("gene", known.index[is_fitted_g], {"excluded": reason_g}),
            {
                "n_genes": int(is_measured_g.sum()),
                "n_fitted_genes": len(weight_g),
                "share_of_fitted_counts": float(weight_g @ is_measured_g / weight_g.sum()),
                "matched_by": key,
            },
        )

    def population(self, census: Census, uses_totals: bool) -> Population:
        """Its whole sizes are those that the cells would have had in the fit."""
        whole, statistics = census.population, census.population.statistics
        if not (uses_totals and "pooled_counts" in census.per_cell):
            statistics = statistics._replace(
                library_size_n=census.per_cell["library_size"][whole.given["index"]],
                partial=Coverage(whole.given["panel"], self.measured_pg, self.share_p),
            )
        given = whole.given | {"size": statistics.whole_size_n}
        return replace(whole, statistics=statistics, given=given, view=self.view)
