"""Progress with the time left: a bar on a terminal or in a notebook, and log lines elsewhere."""

import sys
import time
from typing import Self

from tqdm import tqdm

SECONDS_BETWEEN_LINES, SECONDS_BETWEEN_ROUTINE_LINES = 10, 2
FORMAT = "{desc}: {percentage:3.0f}% {bar} {elapsed} elapsed, {remaining} left"


class Progress:
    """Counts the cells done in one stage after another, on standard error."""

    def __init__(self, enabled: bool) -> None:
        interactive = sys.stderr.isatty() or "ipykernel" in sys.modules
        self._lines = enabled and not interactive
        self._draws = enabled and interactive
        self._bar: tqdm | None = None
        self._printed = time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()

    def begin(self, stage: str, n_cells: int, is_routine: bool = False) -> None:
        """The end of a routine stage, one of many, gets no line if another came just before."""
        self._pause = SECONDS_BETWEEN_ROUTINE_LINES * is_routine
        self._stage, self._total, self._done = stage, n_cells, 0
        self._began = time.monotonic()
        if self._bar is not None:
            self._bar.set_description_str(stage, refresh=False)
            self._bar.reset(n_cells)
        elif self._draws:
            self._bar = tqdm(desc=stage, total=n_cells, bar_format=FORMAT, leave=False)

    def advance(self, n_cells: int) -> None:
        self._done += n_cells
        now = time.monotonic()
        if self._bar is not None:
            self._bar.update(n_cells)
        elif self._lines and now - self._printed >= (
            self._pause if self._done >= self._total else SECONDS_BETWEEN_LINES
        ):
            self._printed = now
            form = FORMAT.replace("{bar}", "of {total:,} cells,")
            line = tqdm.format_meter(
                self._done, self._total, now - self._began, prefix=self._stage, bar_format=form
            )
            print(line, file=sys.stderr, flush=True)
