"""Pictures of results. matplotlib is imported only when one is drawn."""

from typing import TYPE_CHECKING

import xarray as xr

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def sweep(table: xr.Dataset, chosen: int, ax: "Axes | None") -> "Axes":
    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.subplots(figsize=(5.5, 3.5), layout="constrained")[1]
    sizes = table["n_programs"].values
    ax.axvline(chosen, color="0.85", linewidth=6)
    ax.plot(sizes, table["restart_score"].values, ".", color="C0", alpha=0.5)
    ax.plot(sizes, table["score"].values, "o-", color="C0")
    ax.set(xlabel=f"Number of programs ({chosen} chosen)", xticks=sizes)
    ax.set_ylabel("Held-out score (nats per UMI)", color="C0")
    if "stability" in table:
        right = ax.twinx()
        right.plot(sizes, table["stability"].values, "s--", color="C1")
        right.set_ylabel("Mean stability across restarts", color="C1")
        right.set_ylim(min(0, table["stability"].min().item()), 1.03)
    return ax
