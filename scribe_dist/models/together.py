"""Several models as one, so that they share each pass over the counts."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from scribe_dist.anchors.statistics import Statistics
from scribe_dist.models.contract import Arrays, Cells, Conclusion, Model, Report


class Member(NamedTuple):
    state: Any
    report: Report = Report(-np.inf, np.inf)

    @property
    def has_settled(self) -> bool:
        return self.report.movement <= 1


@dataclass(frozen=True)
class Together:
    """Runs of one model from several starts. One that has settled sits out the later rounds."""

    model: Model

    @property
    def max_sampled(self) -> int:
        return self.model.max_sampled

    @property
    def max_passes(self) -> int:
        return self.model.max_passes

    def start(self, statistics: Statistics, previous: Any) -> list[Member]:
        return [Member(self.model.start(statistics, member.state)) for member in previous]

    def broadcast(self, state: list[Member]) -> list[Any]:
        return [None if each.has_settled else self.model.broadcast(each.state) for each in state]

    def local_step(
        self, shared: list[Any], cells: Cells, own: Arrays | None
    ) -> tuple[Arrays, Arrays]:
        summary: Arrays = {}
        kept = dict(own or {})
        for run, of_run in enumerate(shared):
            if of_run is not None:
                found, values = self.model.local_step(of_run, cells, of_member(own, run))
                summary |= _marked(found, run)
                kept |= _marked(values, run)
        return summary, kept

    def global_step(self, state: list[Member], summary: Arrays) -> tuple[list[Member], Report]:
        state = [
            each
            if each.has_settled
            else Member(*self.model.global_step(each.state, of_member(summary, run)))
            for run, each in enumerate(state)
        ]
        elbo_r, movement_r = np.transpose([each.report for each in state])
        return state, Report(float(elbo_r.mean()), float(movement_r.max()))

    def conclude(self, state: list[Member], summary: Arrays) -> Conclusion:
        """Its `shared` is the members' own conclusions."""
        each = [
            self.model.conclude(one.state, of_member(summary, run)) for run, one in enumerate(state)
        ]
        return Conclusion({}, {}, each)


def of_member(arrays: Arrays | None, run: int) -> Arrays:
    mark = f"{run}/"
    return {
        name[len(mark) :]: each for name, each in (arrays or {}).items() if name.startswith(mark)
    }


def _marked(arrays: Arrays, run: int) -> Arrays:
    return {f"{run}/{name}": each for name, each in arrays.items()}
