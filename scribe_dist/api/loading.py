"""The entry point `load`."""

import os

from scribe_dist.api.fitting import Fit
from scribe_dist.api.programs import Programs
from scribe_dist.api.surveying import Survey
from scribe_dist.api.transforming import Transformed
from scribe_dist.results import storage
from scribe_dist.results.result import Result

KINDS: dict[str, type[Result]] = {each.kind: each for each in (Fit, Programs, Survey, Transformed)}


def load(path: str | os.PathLike[str]) -> Result:
    """Open a saved result. Its large tables over cells are read when they are used."""
    kind, groups, attrs = storage.read(path, KINDS)
    return KINDS[kind](**groups, attrs=attrs)
