"""The groups and datasets of a fit's cells. A stratum is those of one group and one dataset."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from scribe_dist.anchors.choosing import as_list, labels_of
from scribe_dist.api.options import Options
from scribe_dist.atlas.source import Atlas
from scribe_dist.errors import InputError

MOST_STRATA, MOST_MEANS = 2_000, 50_000_000
JOINT = "|"
"""Between the values of a group's several columns."""


@dataclass(frozen=True, kw_only=True)
class StrataOptions(Options):
    group_key: str | Sequence[str] | None = None
    dataset_key: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.dataset_key, str | None):
            raise InputError(f"dataset_key must name one column of obs, not {self.dataset_key!r}.")
        keys = as_list(self.group_key)
        if self.group_key is not None and not (
            0 < len(keys) <= 20 and set(map(type, keys)) <= {str, np.str_}
        ):
            raise InputError(
                "group_key must name a column of obs, or list a few. Labels go into obs first."
            )

    @property
    def group_columns(self) -> list[str]:
        return (
            [] if self.group_key is None else list(dict.fromkeys(map(str, as_list(self.group_key))))
        )

    @property
    def label_columns(self) -> list[str]:
        return self.group_columns + ([] if self.dataset_key is None else [self.dataset_key])

    def record(self) -> dict[str, Any]:
        return super().record() | {
            "group_key": self.group_columns or None,
            "dataset_key": self.dataset_key,
        }


class Strata(NamedTuple):
    """Only those that occur."""

    stratum_n: np.ndarray
    group_s: np.ndarray
    dataset_s: np.ndarray
    groups: pd.DataFrame | None
    """By name, with each one's value in the columns that make it."""
    datasets: pd.Index | None

    @classmethod
    def of(cls, atlas: Atlas, options: StrataOptions, index_n: np.ndarray) -> Self:
        """Of the cells at `index`, less any that lack a label."""
        if not options.label_columns:
            return cls(
                np.zeros(len(index_n), np.int32), np.zeros(1, int), np.zeros(1, int), None, None
            )
        labels = [labels_of(atlas, name) for name in options.label_columns]
        code_cn = np.array([level_n[index_n] for level_n, _ in labels])
        code_cn = code_cn[:, (code_cn >= 0).all(axis=0)]
        stratum_n, first_s = _combined(code_cn)
        _check_size(options, len(first_s), len(atlas.var))
        code_cs, n_columns = code_cn[:, first_s], len(options.group_columns)
        (group_s, first_k), (dataset_s, first_d) = map(_combined, np.split(code_cs, [n_columns]))
        values = {
            name: labels[c][1][code_cs[c, first_k]] for c, name in enumerate(options.group_columns)
        }
        groups = _named(pd.DataFrame(values, dtype=object)) if values else None
        datasets = None if options.dataset_key is None else labels[-1][1][code_cs[-1, first_d]]
        return cls(stratum_n.astype(np.int32), group_s, dataset_s, groups, datasets)

    @property
    def n_cells_s(self) -> np.ndarray:
        return np.bincount(self.stratum_n)

    @property
    def labels_s(self) -> dict[str, np.ndarray]:
        """Each stratum's `group` and `dataset`, where there are any."""
        labels = {}
        if self.groups is not None:
            labels["group"] = self.groups.index.to_numpy(object)[self.group_s]
        if self.datasets is not None:
            labels["dataset"] = self.datasets.to_numpy(object)[self.dataset_s]
        return labels

    @property
    def labels_n(self) -> dict[str, np.ndarray]:
        return {name: each[self.stratum_n] for name, each in self.labels_s.items()}


def _combined(code_cn: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Number the combinations that occur, in order; and find one instance of each."""
    number_n = np.zeros(code_cn.shape[1], np.int64)
    for code_n in code_cn:
        number_n = pd.factorize(number_n * (code_n.max(initial=0) + 1) + code_n, sort=True)[0]
    instance = np.empty(number_n.max(initial=-1) + 1, int)
    instance[number_n] = np.arange(len(number_n))
    return number_n, instance


def _named(groups: pd.DataFrame) -> pd.DataFrame:
    names = pd.Index([JOINT.join(row) for row in groups.to_numpy()], object)
    if names.has_duplicates:
        raise InputError(
            f"Two groups would both be called {names[names.duplicated()][0]!r}, since values of "
            f"{list(groups)} hold {JOINT!r}. Join those columns into one for group_key."
        )
    return groups.set_axis(names)


def _check_size(options: StrataOptions, n_strata: int, n_genes: int) -> None:
    if n_strata > (most := min(MOST_STRATA, MOST_MEANS // n_genes)):
        raise InputError(
            f"obs{options.label_columns} make {n_strata:,} sets of cells that would each get their "
            f"own means, and the limit for {n_genes:,} genes is {most:,}. Use coarser "
            "columns, or fit some of the groups at a time with `cells`."
        )
