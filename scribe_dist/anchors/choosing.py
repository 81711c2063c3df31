"""The cells and genes that the user chose, as masks over the atlas."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from scribe_dist.atlas.source import Atlas
from scribe_dist.errors import InputError, check_choice, nearest_hint

NOT_CHOSEN = "not chosen"


def chosen_cells(atlas: Atlas, cells: Any) -> np.ndarray:
    chosen_n = np.ones(atlas.n_cells, bool)
    if isinstance(cells, Mapping):
        for column, allowed in cells.items():
            chosen_n &= _is_allowed(required_column(atlas, column), column, as_list(allowed))
    elif cells is not None:
        chosen_n[atlas.order] = mask_of("cell", cells, [atlas.cell_names[atlas.order]])
    if not chosen_n.any():
        raise InputError(f"`cells` chooses none of the {atlas.n_cells:,} cells.")
    return chosen_n


def chosen_genes(atlas: Atlas, genes: Any) -> np.ndarray:
    """A gene answers to its name, its symbol and its identifier."""
    if genes is None:
        return np.ones(len(atlas.var), bool)
    aliases = [pd.Index(atlas.var[name]) for name in ("symbol", "gene_id") if name in atlas.var]
    chosen_g = mask_of("gene", genes, [atlas.var.index, *aliases])
    if not chosen_g.any():
        raise InputError(f"`genes` chooses none of the {len(atlas.var):,} genes.")
    return chosen_g


def required_column(atlas: Atlas, name: str, also: Sequence[str] = ()) -> pd.Series:
    """`also` are other names that the caller takes, for the hint."""
    for file in atlas.files:
        if not file.labels.obs_columns:
            raise InputError(f"There is no column {name!r} in {file.name}: it has only cell names.")
        check_choice(
            f"obs column of {file.name}:", name, [*map(str, file.labels.obs_columns), *also]
        )
    if (column := atlas.column(name)) is None:
        raise InputError(f"obs[{name!r}] is of a kind that cannot be compared.")
    return column


def labels_of(atlas: Atlas, name: str) -> tuple[np.ndarray, pd.Index]:
    """Each cell's level, or -1 if it has none; and the levels as text. Files are a column too."""
    if name == "file" and atlas.column(name) is None:
        return atlas.file_n, pd.Index([file.name for file in atlas.files], object)
    code_n, values = pd.factorize(required_column(atlas, name))
    spelled = [spelling(value) or None for value in np.asarray(values)]
    level_v, levels = pd.factorize(np.array(spelled, object), sort=True)
    return np.append(level_v, -1)[code_n], pd.Index(levels, object)


def as_list(values: Any) -> list[Any]:
    return list(values) if pd.api.types.is_list_like(values) else [values]


def spelling(value: Any) -> str:
    """One for a stored value and for the same value typed on a command line."""
    if isinstance(value, float | np.floating) and float(value).is_integer():
        return str(int(value))
    return str(value).capitalize() if str(value).lower() in ("true", "false") else str(value)


def _is_allowed(column: pd.Series, name: str, allowed: list[Any]) -> np.ndarray:
    code_n, levels = pd.factorize(column, use_na_sentinel=False)
    spelled, asked = pd.Index(list(map(spelling, np.asarray(levels)))), list(map(spelling, allowed))
    for value in asked:
        # Both truth values may always be named: that is how a default is switched off.
        if value not in spelled and not {value, *spelled} <= {"True", "False", "nan"}:
            examples = ", ".join(spelled[:8]) + ", ..." * (len(spelled) > 8)
            raise InputError(
                f"No cell has {value!r} in obs[{name!r}].{nearest_hint(value, spelled)} "
                f"Its values are {examples}."
            )
    return spelled.isin(asked)[code_n]


def mask_of(what: str, given: Any, aliases: Sequence[pd.Index]) -> np.ndarray:
    names = aliases[0]
    if hasattr(given, "to_series") and not isinstance(given, pd.Index):
        given = given.to_series()
    if isinstance(given, np.ndarray):
        given = pd.Series(np.ravel(given))
    values = given if isinstance(given, pd.Series) else pd.Series(as_list(given))
    kind = pd.api.types.infer_dtype(values.astype(object) if values.dtype == "category" else values)
    if kind == "boolean":
        mask = values.isin([True]).to_numpy()
        is_labelled = pd.api.types.is_string_dtype(values.index)
        if is_labelled and not np.array_equal(values.index.astype(object), names):
            return mask_of(what, values.index[mask], aliases)
        if len(mask) != len(names):
            raise InputError(
                f"The mask `{what}s` has {len(mask):,} values for {len(names):,} {what}s."
            )
        return mask
    if kind not in ("string", "empty"):
        raise InputError(f"`{what}s` must be a boolean mask or a list of names, not {kind} values.")
    mask, unknown = (
        np.zeros(len(names), bool),
        pd.Index(values.dropna().astype(object).unique(), object),
    )
    for alias in aliases:
        mask |= alias.isin(unknown)
        unknown = unknown[~unknown.isin(alias)]
    if len(unknown):
        others = f", nor {len(unknown) - 1:,} more of `{what}s`" * (len(unknown) > 1)
        known = (name for alias in aliases for name in alias[:100_000].dropna())
        raise InputError(
            f"There is no {what} {unknown[0]!r}{others}.{nearest_hint(unknown[0], known)}"
        )
    if what == "cell" and mask.sum() > values.count():
        repeated = names[mask][names[mask].duplicated()][0]
        raise InputError(
            f"Several cells are called {repeated!r}, as barcodes repeat between samples. Choose "
            "with a boolean array over all the cells in their order, or by a column of obs."
        )
    return mask
