"""What every file format offers: its matrices, each with the way to its labels."""

from collections.abc import Callable, Collection
from typing import NamedTuple

import numpy as np
import pandas as pd

from scribe_dist.atlas.layouts.contract import Matrix

ORGANISM_FIELDS = ("organism_ontology_term_id", "organism")
CELLXGENE_COLUMN = "assay_ontology_term_id"


class Wanted(NamedTuple):
    """What to read beside the names. A million cells' other columns would take long."""

    obs: Collection[str] = ()
    varm: str | None = None


class Labels(NamedTuple):
    obs: pd.DataFrame
    obs_columns: list[str]
    """All that the file has."""
    var: pd.DataFrame
    organism: str | None = None
    """As `uns` gives it."""
    varm: pd.DataFrame | None = None
    columns: np.ndarray | None = None
    """Where the genes of `var` are in the matrix, if they are not all of its columns in order."""
    order: np.ndarray | None = None
    """The rows in the order in which the user has them, if that is another."""
    n_columns: int | None = None
    """How many columns are named, if that is more than `var` has."""
    note: str | None = None
    other_var: pd.DataFrame | None = None
    """A table that may know more of the features: the parent's of a view, or that of X for raw."""


class Candidate(NamedTuple):
    """A matrix that may hold the counts."""

    table: str
    """The path of its modality, table or genome; empty where a file has only one."""
    slot: str
    """X, raw/X or layers/NAME."""
    matrix: Callable[[], Matrix]
    labels: Callable[[Wanted], Labels]
    is_cellxgene: bool = False
    doubt: str | None = None
    """Why it is not taken unless the user names it."""

    @property
    def key(self) -> str:
        return f"{self.table}/{self.slot}".strip("/")
