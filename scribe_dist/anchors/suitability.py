"""Cells that a file itself marks as unfit: repeats, read counts, and strays of another organism."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from scribe_dist.anchors.choosing import NOT_CHOSEN, chosen_cells, spelling
from scribe_dist.anchors.organism import organism_named
from scribe_dist.atlas.formats.contract import CELLXGENE_COLUMN, ORGANISM_FIELDS, Labels
from scribe_dist.atlas.source import Atlas
from scribe_dist.errors import InputError

PRIMARY, ASSAY_COLUMNS = "is_primary_data", ("assay", CELLXGENE_COLUMN)
COLUMNS = (PRIMARY, *ASSAY_COLUMNS, *ORGANISM_FIELDS)
READ_COUNT_ASSAYS = (
    r"smart.?(seq|like|er\b)|fluidigm c1|quartz-seq$|full.length single|"
    r"EFO:(0003755|0008441|0008747|0008763|0008877|0008930|0008931|0008956|0009810|0009999|"
    r"0010006|0010058|0010184|0022396|0022488|0030060|0700016)"
)
"""The protocols without UMIs, by name and by ontology term."""
NO_ORGANISM = ("", "nan", "na", "none", "unknown")
MOST_STRAYS = 0.2


class Objection(NamedTuple):
    reason: str
    columns: tuple[str, ...]
    """Choosing by one of them overrules it."""
    cause: str
    applies_n: np.ndarray


class Exclusions(NamedTuple):
    reason_n: np.ndarray
    """Why each cell is left out, as far as is known before reading; empty if it is not."""
    notes: list[str]


def exclude_by_labels(atlas: Atlas, cells: Any, organism: str | None) -> Exclusions:
    """A mask or a list of names picks each cell on purpose, and overrules every objection."""
    reason_n = np.array([NOT_CHOSEN, ""], object)[chosen_cells(atlas, cells).astype(np.int8)]
    notes: list[str] = []
    if cells is not None and not isinstance(cells, Mapping):
        for objection in _objections(atlas, reason_n, None, refuse=False):
            if count := np.sum(objection.applies_n & (reason_n == "")):
                notes.append(f"Chosen cells that {objection.cause} are kept: {count:,}.")
        return Exclusions(reason_n, notes)
    named = set(cells or ())
    for objection in _objections(atlas, reason_n, organism, not named & set(ORGANISM_FIELDS)):
        applies_n = objection.applies_n & (reason_n == "")
        if applies_n.any() and not named & set(objection.columns):
            reason_n[applies_n] = objection.reason
            present = (name for name in objection.columns if atlas.column(name) is not None)
            notes.append(f"Cells that {objection.cause} are excluded: {applies_n.sum():,}.")
            if column := next(present, None):
                notes[-1] += (
                    f" To keep them, choose by that column: cells={{{column!r}: [...]}} "
                    f"(--cells {column}=...)."
                )
    if not (reason_n == "").any():
        raise InputError(f"No cell of {atlas.name} is left. {' '.join(notes)}")
    return Exclusions(reason_n, notes)


def organisms_of(labels: Labels) -> pd.Categorical:
    """Each cell's, under one spelling; missing where the file does not say."""
    given = (labels.obs[field] for field in ORGANISM_FIELDS if field in labels.obs)
    if (column := next((column for column in given if column.notna().any()), None)) is None:
        code_n, levels = np.zeros(len(labels.obs), np.int8), [labels.organism or ""]
    else:
        code_n, levels = pd.factorize(column)
    spelled = (organism_named(str(level)) or str(level) for level in levels)
    names = [None if name.strip().lower() in NO_ORGANISM else name for name in spelled]
    code_of_level, distinct = pd.factorize(np.array(names, object))
    return pd.Categorical.from_codes(np.r_[code_of_level, -1][code_n], distinct)


def _objections(
    atlas: Atlas, reason_n: np.ndarray, organism: str | None, refuse: bool
) -> Iterator[Objection]:
    def where(columns: tuple[str, ...], test: Callable[[pd.Index], Any]) -> np.ndarray:
        applies_n = np.zeros(atlas.n_cells, bool)
        for file, rows in zip(atlas.files, atlas.rows, strict=True):
            for name in set(columns) & set(file.labels.obs):
                code_n, levels = pd.factorize(file.labels.obs[name], use_na_sentinel=False)
                applies_n[rows] |= np.asarray(test(pd.Index(list(map(spelling, levels)))))[code_n]
        return applies_n

    is_repeat_n = where((PRIMARY,), lambda levels: levels.isin(["False", "0"]))
    yield Objection("repeat", (PRIMARY,), f"are repeats of others ({PRIMARY})", is_repeat_n)
    has_reads_n = where(
        ASSAY_COLUMNS, lambda levels: levels.str.match(READ_COUNT_ASSAYS, case=False)
    )
    cause = "come from read-count assays such as Smart-seq"
    yield Objection("read counts", ASSAY_COLUMNS, cause, has_reads_n)
    is_stray_n = _strays(atlas, reason_n == "", organism, refuse)
    yield Objection("other organism", ORGANISM_FIELDS, "are of another organism", is_stray_n)


def _strays(atlas: Atlas, left_n: np.ndarray, organism: str | None, refuse: bool) -> np.ndarray:
    is_stray_n = np.zeros(atlas.n_cells, bool)
    organisms = [organisms_of(file.labels) for file in atlas.files]
    tallies = [
        each[left_n[rows]]
        .value_counts()
        .loc[lambda counts: counts > 0]
        .sort_values(ascending=False)
        for each, rows in zip(organisms, atlas.rows, strict=True)
    ]
    is_among_them = any(organism in counts for counts in tallies)
    for file, rows, organism_n, counts in zip(
        atlas.files, atlas.rows, organisms, tallies, strict=True
    ):
        if is_among_them or len(counts) > 1:
            main = organism if is_among_them else counts.index[0]
            is_stray_n[rows] = pd.notna(organism_n) & (organism_n != main)
            if refuse and not is_among_them and counts.iloc[0] < (1 - MOST_STRAYS) * counts.sum():
                mixture = ", ".join(f"{count:,} {name}" for name, count in counts.items())
                raise InputError(
                    f"{file.name} mixes organisms ({mixture}). Choose one with `cells` (--cells), "
                    'or name it as priors={"organism": ...} (--organism).'
                )
    return is_stray_n
