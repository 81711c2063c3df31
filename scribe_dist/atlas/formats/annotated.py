"""AnnData in a file, alone or as the tables of a MuData or a SpatialData."""

from functools import partial
from typing import Any

from scribe_dist.atlas.formats.contract import (
    CELLXGENE_COLUMN,
    ORGANISM_FIELDS,
    Candidate,
    Labels,
    Wanted,
)
from scribe_dist.atlas.formats.finding import COUNTS_NAMES, RNA_NAMES
from scribe_dist.atlas.formats.trees import (
    Tree,
    column_names,
    is_array,
    is_matrix,
    read_frame,
    read_values,
)
from scribe_dist.atlas.storage.places import reading
from scribe_dist.errors import InputError

CONTAINERS = ("mod", "tables", "table")


def annotated_candidates(tree: Tree, layer: str | None) -> list[Candidate]:
    asked = (layer or "X").split("/")
    if found := _of_table(tree, "", tree.root, asked):
        return found
    return [
        candidate
        for container in CONTAINERS
        for name, table in tree.members(tree.root.get(container), [*RNA_NAMES, *asked]).items()
        for candidate in _of_table(tree, f"{container}/{name}", table, asked)
    ]


def _of_table(tree: Tree, path: str, table: Any, asked: list[str]) -> list[Candidate]:
    if is_array(table):
        return []
    raw = table.get("raw")
    nodes = {
        "X": table.get("X"),
        "raw/X": table.get("raw.X") if raw is None else tree.member(raw, "X"),
    }
    layers = tree.members(table.get("layers"), [*COUNTS_NAMES, asked[-1]])
    nodes |= {f"layers/{name}": node for name, node in layers.items()}
    nodes = {slot: node for slot, node in nodes.items() if is_matrix(node)}
    obs = table.get("obs") if "raw/X" in nodes else None
    return [
        Candidate(
            path,
            slot,
            partial(tree.matrix, node, f"{path}/{slot} in {tree.place.name}".lstrip("/")),
            partial(_labels, tree, table, slot),
            is_cellxgene=obs is not None and CELLXGENE_COLUMN in column_names(obs),
        )
        for slot, node in nodes.items()
    ]


def _labels(tree: Tree, table: Any, slot: str, wanted: Wanted) -> Labels:
    with reading(tree.place, f"read obs and var of {tree.place.name}"):
        obs, uns = table["obs"], table.get("uns")
        var = table["var" if slot != "raw/X" else "raw/var" if "raw" in table else "raw.var"]
        declared = (tree.member(uns, field) for field in ORGANISM_FIELDS)
        organisms = (str(read_values(n).item()) for n in declared if is_array(n) and n.size == 1)
        varm = tree.member(table.get("varm"), wanted.varm) if wanted.varm else None
        if is_array(varm):
            raise InputError(
                f"varm[{wanted.varm!r}] must be a DataFrame with a column per dataset."
            )
        return Labels(
            read_frame(obs, wanted.obs, uns),
            column_names(obs),
            read_frame(var, None, uns),
            next(organisms, None),
            None if varm is None else read_frame(varm, None),
            other_var=read_frame(table["var"], None, uns) if slot == "raw/X" else None,
        )
