"""The result of `factorize`."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd
import xarray as xr

from scribe_dist.anchors.choosing import as_list, mask_of
from scribe_dist.api.transforming import Transformed, transform_by_programs
from scribe_dist.atlas.source import Source
from scribe_dist.errors import InputError, check_integer
from scribe_dist.results import plots
from scribe_dist.results.result import Result
from scribe_dist.results.variables import table

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MOST_EXPECTED = 2**30
FAINT = 0.3
"""Of the average gene's rate. A fold change between rates that are fainter counts for less."""
SHOWN_PROGRAMS, SHOWN_GENES = 40, 6


@dataclass(repr=False, eq=False)
class Programs(Result):
    """Gene programs, each summing to 1 over the genes, in order of falling share of the counts.

    Each factor is its posterior mean, with `NAME_lower` and `NAME_upper` at 95%.
    """

    programs: xr.Dataset
    history: xr.Dataset | None = None
    sweep: xr.Dataset | None = None
    kind = "programs"

    @classmethod
    def from_factors(cls, theta: Any, beta: Any) -> Self:
        """Programs from elsewhere: cells x programs and programs x genes, on any scale.

        DataFrames give the cells and genes their names. The factors count as exact.
        """
        cells, genes = _factor("theta", theta), _factor("beta", beta)
        if cells.shape[1] != len(genes):
            raise InputError(
                f"theta has {cells.shape[1]} programs as columns, and beta {len(genes)} as rows."
            )
        if set(cells.columns) == set(genes.index) and genes.index.is_unique:
            genes = genes.loc[cells.columns]
        elif not any(isinstance(each, pd.RangeIndex) for each in (cells.columns, genes.index)):
            raise InputError(
                f"theta's programs are {list(cells.columns[:3])}, and beta's "
                f"{list(genes.index[:3])}. Give them the same labels, or one of them none."
            )
        total_k = genes.to_numpy().sum(axis=1)
        intensity_nk, labels = cells.to_numpy() * total_k, pd.RangeIndex(len(genes))
        if not (total_k.all() and intensity_nk.any()):
            raise InputError(
                "Every program in beta, and some cell in theta, must be above 0 somewhere."
            )
        order_k = np.argsort(-intensity_nk.sum(axis=0), kind="stable")
        intensity = xr.Variable(("cell", "program"), intensity_nk[:, order_k])
        rate = xr.Variable(("program", "gene"), (genes.to_numpy() / total_k[:, None])[order_k])
        of_cells = {
            "intensity": intensity,
            "proportion": intensity / intensity.sum("program"),
            "exposure": np.ones(len(cells)),
            "excluded": np.where(intensity_nk.any(axis=1), "", "empty").astype(object),
        }

        def group(dim: str, names: pd.Index, columns: dict[str, Any]) -> xr.Dataset:
            columns.setdefault("excluded", np.full(len(names), "", object))
            found = table(dim, names.astype(str).astype(object), columns, "counts")
            return found.assign_coords(program=labels.to_numpy())

        return cls(
            group("gene", genes.columns, {"rate": rate}),
            group("cell", cells.index, of_cells),
            {"n_programs": len(labels), "units": "counts", "files": [], "notes": []},
            table("program", labels, {"share": intensity.sum("cell") / intensity.sum()}),
        )

    def top_genes(self, n: int = 20) -> pd.DataFrame:
        """Each program's `n` most distinctive genes, the best first.

        `log2_fold_change` is over the mean of the other programs. The ranking uses the lower end
        of the gene's interval, so that neither abundance nor a few chance counts put it on top.
        """
        check_integer("n", n, 1)
        genes = self.genes.isel(gene=self.genes["excluded"].values == "")
        rate_kg = genes["rate"].values.astype(float)
        others_kg = (rate_kg.sum(axis=0) - rate_kg).clip(0) / max(len(rate_kg) - 1, 1)
        faint = FAINT / rate_kg.shape[1]
        sure_kg = (genes.get("rate_lower", genes["rate"]).values + faint) / (others_kg + faint)
        top_kr = np.argsort(-sure_kg, axis=1, kind="stable")[:, :n]
        index = pd.MultiIndex.from_product(
            [genes["program"].values, range(1, top_kr.shape[1] + 1)], names=["program", "rank"]
        )
        with np.errstate(divide="ignore", invalid="ignore"):
            of_program = {"rate": rate_kg, "log2_fold_change": np.log2(rate_kg / others_kg)}
        columns = {name: genes[name].values[top_kr] for name in ("gene", "symbol") if name in genes}
        columns |= {name: np.take_along_axis(each, top_kr, 1) for name, each in of_program.items()}
        return pd.DataFrame({name: each.ravel() for name, each in columns.items()}, index)

    def expected_counts(self, cells: Any = None, genes: Any = None) -> xr.DataArray:
        """The fitted mean counts, for cells and genes chosen by a mask or by names."""
        rows = _chosen(self.cells, "cell", cells, [])
        columns = _chosen(self.genes, "gene", genes, ["symbol", "gene_id"])
        if len(rows) * len(columns) > MOST_EXPECTED:
            raise InputError(
                f"{len(rows):,} cells by {len(columns):,} genes is more than the limit of "
                f"{MOST_EXPECTED:,} values. Choose fewer `cells` or `genes`."
            )
        of_cells, of_genes = self.cells.isel(cell=rows), self.genes.isel(gene=columns)
        theta_nk = of_cells["intensity"].values * of_cells["exposure"].values[:, None]
        mean_ng = theta_nk @ of_genes["rate"].values
        if "multiplier" in of_genes:
            dataset_n = of_genes.indexes["dataset"].get_indexer(of_cells["dataset"].values)
            mean_ng *= of_genes["multiplier"].values[dataset_n]
        coords = [("cell", of_cells["cell"].values), ("gene", of_genes["gene"].values)]
        attrs = {"units": "counts", "description": "The fitted mean count."}
        return xr.DataArray(mean_ng, coords, name="expected_counts", attrs=attrs)

    def transform(self, source: Source, **options: Any) -> Transformed:
        """Infer new cells' intensities and proportions, with the programs held as they are.

        Genes are matched by identifier, in any order, and those that `source` lacks count as
        unmeasured. The options are those of `factorize` that say what to read and where to work;
        `exposure` and `dataset_key` are by default what they were.
        """
        return transform_by_programs(self, self.programs, source, options)

    def plot_sweep(self, ax: "Axes | None" = None) -> "Axes":
        """The held-out score and the stability, against the number of programs."""
        if self.sweep is None:
            raise InputError(
                "There was no sweep. Give factorize a list as n_programs, or restarts."
            )
        return plots.sweep(self.sweep, self.attrs["n_programs"], ax)

    def _facts(self) -> dict[str, str]:
        model, facts = (
            [f"{self.attrs['n_programs']} programs", f"intensity in {self.attrs['units']}"],
            {},
        )
        if "multiplier" in self.genes:
            model.append(f"multipliers for {self.genes.sizes['dataset']:,} datasets")
        if self.history is None:
            facts["model"] = ", ".join([*model, "from given factors"])
        else:
            facts = {"status": self._status(), "model": ", ".join(model), **super()._facts()}
        if self.sweep is not None:
            for size, row in self.sweep.drop_dims("restart").to_dataframe().iterrows():
                mark = " (the best)" * (
                    size == self.attrs["n_programs"] and self.sweep["score"].size > 1
                )
                facts[f"K = {size}"] = f"held-out score {row['score']:.4f}{_how_stable(row)}{mark}"
        top = self.top_genes(SHOWN_GENES)
        for program, row in self.programs.to_dataframe()[:SHOWN_PROGRAMS].iterrows():
            names = top.get("symbol", top["gene"]).replace("", np.nan).fillna(top["gene"])[program]
            facts[f"# {program}"] = f"{row['share']:5.1%}{_how_stable(row)}: {' '.join(names)}"
        return facts


def _how_stable(row: pd.Series) -> str:
    return f", stability {row['stability']:.2f}" if "stability" in row else ""


def _factor(name: str, given: Any) -> pd.DataFrame:
    try:
        frame = pd.DataFrame(
            given.to_pandas() if hasattr(given, "to_pandas") else given, dtype=float
        )
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be a table of numbers: {error}.") from None
    if frame.empty or not (np.isfinite(frame) & (frame >= 0)).all(axis=None):
        raise InputError(f"{name} must be a table of finite numbers, none below 0.")
    return frame


def _chosen(data: xr.Dataset, what: str, chosen: Any, aliases: list[str]) -> np.ndarray:
    """Names keep the order that they were given in."""
    if chosen is None:
        return np.arange(data.sizes[what])
    names = [pd.Index(data[each].values) for each in (what, *aliases) if each in data]
    places = np.flatnonzero(mask_of(what, chosen, names))
    asked = pd.Index(pd.unique(np.asarray(as_list(chosen), object)), object)
    return places[
        np.argsort(
            np.max([asked.get_indexer(each[places]) for each in names], axis=0), kind="stable"
        )
    ]
