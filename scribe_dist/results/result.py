"""What the entry points return: thin objects over xarray Datasets."""

import html
import os
import textwrap
from collections import Counter
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import xarray as xr

from scribe_dist.results import annotation, storage

if TYPE_CHECKING:
    from anndata import AnnData


@dataclass(repr=False, eq=False)
class Result:
    genes: xr.Dataset
    cells: xr.Dataset
    attrs: dict[str, Any]
    kind: ClassVar[str]

    def save(self, out: str | os.PathLike[str], overwrite: bool = False) -> None:
        """Write a Zarr store that `load` or `xarray.open_datatree` opens; all of it or nothing."""
        groups = {name: value for name, value in vars(self).items() if name != "attrs"}
        storage.write(out, self.kind, groups, self.attrs, overwrite)

    def annotate(self, adata: "AnnData", prefix: str = "scribe_") -> None:
        """Add each variable to `adata.var` or `adata.obs` as `prefix` + its name, matched by name.

        Genes and cells that the result lacks get missing values.
        """
        annotation.annotate(adata, self.genes, self.cells, prefix)

    def _facts(self) -> dict[str, str]:
        attrs, files = self.attrs, self.attrs["files"]
        where = f"{files[0]['source'] or 'an AnnData'}: {files[0]['layer_reason']}"
        if len(files) > 1:
            where = f"{len(files):,} files (see attrs['files'])"
        sizes = self.cells["library_size"].values[self.cells["excluded"].values == ""]
        low, median, high = np.quantile(sizes, [0.05, 0.5, 0.95])
        total = f", {attrs['total_mrna']:,.0f} in a cell" if attrs["total_mrna"] else ""
        why = (
            ""
            if attrs["scale_reason"] == attrs["organism_reason"]
            else f": {attrs['scale_reason']}"
        )
        return {
            "counts": f"{attrs['layer']} in {where}",
            "cells": _tally(self.cells),
            "genes": _tally(self.genes),
            "depth": f"median {median:,.0f} counts, 90% of cells from {low:,.0f} to {high:,.0f}",
            "organism": f"{attrs['organism'] or 'unknown'}: {attrs['organism_reason']}",
            "scale": f"{attrs['units']}{total}{why}",
        }

    def _rows(self) -> list[tuple[str, str]]:
        contents = [
            (
                f".{name}",
                ", ".join(v for v in map(str, data) if not v.endswith(("_lower", "_upper"))),
            )
            for name, data in [("genes", self.genes), ("cells", self.cells)]
        ]
        return [*self._facts().items(), *contents, *(("note", n) for n in self.attrs["notes"])]

    def __repr__(self) -> str:
        lines = [
            textwrap.fill(
                text,
                100,
                initial_indent=f"  {label:<10}",
                subsequent_indent=" " * 12,
                break_long_words=False,
                break_on_hyphens=False,
            )
            for label, text in self._rows()
        ]
        return "\n".join([f"scribe-dist {self.kind}", *lines])

    def _repr_html_(self) -> str:
        rows = "".join(
            f'<tr><th style="vertical-align:top">{label}</th>'
            f'<td style="text-align:left">{html.escape(text)}</td></tr>'
            for label, text in self._rows()
        )
        return f"<table><caption><b>scribe-dist {self.kind}</b></caption>{rows}</table>"


class Survey(Result):
    """Library sizes, gene statistics and anchors, from one pass over the counts."""

    kind = "survey"

    def _facts(self) -> dict[str, str]:
        memory, scratch = (self.attrs[f"fit_{name}_bytes"] / 1e9 for name in ("memory", "scratch"))
        needs = f"needs about {memory:.1f} GB of memory here, and {scratch:.1f} GB of scratch space"
        return {**super()._facts(), "a fit": needs}


@dataclass(repr=False, eq=False)
class Fit(Result):
    """The posterior: each parameter's median, with `NAME_lower` and `NAME_upper` at 95%."""

    history: xr.Dataset
    kind = "fit"

    def _facts(self) -> dict[str, str]:
        options, passes = self.attrs["options"], self.attrs["passes"]
        model = [
            "negative binomial",
            "variable capture" if options["variable_capture"] else "no capture",
            f"{options['priors']['odds_ratio']} phi",
            *["mean anchor"] * options["expression_anchor"],
        ]
        after = f"after {passes} pass{'es' * (passes > 1)} over the cells"
        status = (
            "converged {}" if self.attrs["converged"] else "NOT CONVERGED {}: do not rely on it"
        )
        return {"status": status.format(after), "model": ", ".join(model), **super()._facts()}


def _tally(data: xr.Dataset) -> str:
    reason_n = data["excluded"].values
    reasons = Counter(reason_n[reason_n != ""])
    if not reasons:
        return f"{len(reason_n):,}"
    counts = ", ".join(f"{count:,} {reason}" for reason, count in reasons.most_common())
    return f"{len(reason_n) - reasons.total():,} of {len(reason_n):,} (excluded: {counts})"


def load(path: str | os.PathLike[str]) -> Result:
    """Open a saved fit or survey."""
    kinds: dict[str, type[Result]] = {"fit": Fit, "survey": Survey}
    kind, groups, attrs = storage.read(path, kinds)
    return kinds[kind](**groups, attrs=attrs)
