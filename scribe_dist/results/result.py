"""What the entry points return: thin objects over xarray Datasets."""

import html
import os
import textwrap
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
import xarray as xr

from scribe_dist.results import annotation, storage
from scribe_dist.results.streaming import Piece, collected
from scribe_dist.results.variables import in_order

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
        storage.write(out, self.kind, self._groups(), self.attrs, overwrite)
        if storage.has_tables_in(self.cells, out):
            self.cells = storage.read_group(out, "cells")

    def annotate(self, adata: "AnnData", prefix: str = "scribe_") -> None:
        """Add each variable to `adata.var` or `adata.obs` as `prefix` + its name, matched by name.

        Tables over programs, groups or datasets go to `varm` and `obsm`. Genes and cells that the
        result lacks get missing values.
        """
        annotation.annotate(adata, self.genes, self.cells, prefix)

    def _groups(self) -> dict[str, xr.Dataset]:
        return {name: each for name, each in vars(self).items() if isinstance(each, xr.Dataset)}

    def _completed(self, pieces: Iterable[Piece], out: Any, overwrite: bool) -> Self:
        """With the cells' last variables, which go straight to `out` if there is one."""
        if out is None:
            self.cells = in_order(collected(self.cells, pieces))
        else:
            storage.write(out, self.kind, self._groups(), self.attrs, overwrite, pieces)
            streamed = storage.read_group(out, "cells", without=list(self.cells.variables))
            self.cells = in_order(self.cells.assign(streamed.variables))
        return self

    def _facts(self) -> dict[str, str]:
        attrs, files = self.attrs, self.attrs["files"]
        where = f"{files[0]['source'] or 'an AnnData'}: {files[0]['layer_reason']}"
        if len(files) > 1:
            where = f"{len(files):,} files (see attrs['files'])"
        sizes = self.cells["library_size"].values[self.cells["excluded"].values == ""]
        low, median, high = np.quantile(sizes, [0.05, 0.5, 0.95])
        return {
            "counts": f"{attrs['layer']} in {where}",
            "cells": _tally(self.cells),
            "genes": _tally(self.genes),
            "depth": f"median {median:,.0f} counts, 90% of cells from {low:,.0f} to {high:,.0f}",
        }

    def _scale_facts(self) -> dict[str, str]:
        attrs = self.attrs
        total = f", {attrs['total_mrna']:,.0f} in a cell" if attrs["total_mrna"] else ""
        is_known = attrs["scale_reason"] == attrs["organism_reason"]
        return {
            "organism": f"{attrs['organism'] or 'unknown'}: {attrs['organism_reason']}",
            "scale": f"{attrs['units']}{total}" + f": {attrs['scale_reason']}" * (not is_known),
        }

    def _status(self) -> str:
        passes = self.attrs["passes"]
        after = f"after {passes} pass{'es' * (passes > 1)} over the cells"
        return (
            f"converged {after}"
            if self.attrs["converged"]
            else f"NOT CONVERGED {after}: do not rely on it"
        )

    def _rows(self) -> list[tuple[str, str]]:
        contents = [
            (
                f".{name}",
                ", ".join(v for v in map(str, data) if not v.endswith(("_lower", "_upper"))),
            )
            for name, data in self._groups().items()
            if name not in ("history", "dependence")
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


def _tally(data: xr.Dataset) -> str:
    reason_n = data["excluded"].values
    reasons = Counter(reason_n[reason_n != ""])
    if not reasons:
        return f"{len(reason_n):,}"
    counts = ", ".join(f"{count:,} {reason}" for reason, count in reasons.most_common())
    return f"{len(reason_n) - reasons.total():,} of {len(reason_n):,} (excluded: {counts})"
