"""Cells that a model can be fitted to, and the portion of them that one task gets."""

import uuid
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from scribe_dist.anchors.statistics import Statistics
from scribe_dist.atlas.block import Block
from scribe_dist.atlas.choice import Choice
from scribe_dist.atlas.view import View
from scribe_dist.engine.devices import DeviceCells
from scribe_dist.engine.job import Shard
from scribe_dist.engine.workspace import Workspace
from scribe_dist.models.contract import Arrays


class Portion(NamedTuple):
    key: str
    choice: Choice
    given: Arrays
    view: View | None

    def cells(self, space: Workspace, blocks: list[Block], spills: bool = True) -> DeviceCells:
        """What is costly to choose or to see is kept for the next round."""
        if (view := self.view) is None or view.changes_nothing:
            choose, is_few = partial(self.choice.apply, blocks), self.choice.kept_n.mean() < 0.5
            chosen = space.blocks(self.key, choose, spills) if is_few else choose()
            return DeviceCells(chosen, self.choice.width, self.given)

        def seen(held_out: bool = False) -> list[Block]:
            chosen = self.choice.apply(blocks)
            indices = np.split(self.given["index"], np.cumsum([b.n_cells for b in chosen])[:-1])
            return [view.apply(*pair, held_out) for pair in zip(chosen, indices, strict=True)]

        shown = space.blocks(self.key, seen, spills)
        return DeviceCells(shown, view.n_genes, self.given, partial(seen, held_out=True))


@dataclass(frozen=True)
class Population:
    shards: list[Shard]
    choice: Choice
    statistics: Statistics
    """Of the chosen cells' counts, whatever the view."""
    given: Arrays
    """What is known of each chosen cell; see `Cells.given`."""
    view: View | None = None
    key: str = field(default_factory=lambda: uuid.uuid4().hex, init=False)

    @property
    def n_cells(self) -> int:
        return len(self.given["index"])

    def subset(self, kept_n: np.ndarray) -> "Population":
        """Some of the chosen cells, where they lie. It keeps the statistics of them all."""
        among_read_n = self.choice.kept_n.copy()
        among_read_n[among_read_n] = kept_n
        given = {name: values[kept_n] for name, values in self.given.items()}
        return replace(self, choice=self.choice._replace(kept_n=among_read_n), given=given)

    def portions(self) -> list[tuple[Shard, slice, Portion]]:
        """For each shard that has chosen cells; the slice is their place among all of those."""
        shards = [shard for shard in self.shards if self.choice.kept_n[shard.rows].any()]
        choices = [self.choice.within(shard.rows) for shard in shards]
        bounds = pairwise(np.cumsum([0, *(choice.kept_n.sum() for choice in choices)]).tolist())
        found = []
        for shard, choice, ends in zip(shards, choices, bounds, strict=True):
            given = {name: values[slice(*ends)] for name, values in self.given.items()}
            portion = Portion(f"{shard.key}-{self.key}", choice, given, self.view)
            found.append((shard, slice(*ends), portion))
        return found
