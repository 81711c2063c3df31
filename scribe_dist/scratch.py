"""How much of a scratch disk may be used."""

import shutil
from pathlib import Path

RESERVED_SHARE = 0.1


class DiskRoom:
    """Leaves for others a share of the space that was free at the start."""

    def __init__(self, folder: str | Path) -> None:
        self._folder, self._reserve = folder, RESERVED_SHARE * shutil.disk_usage(folder).free

    def require(self, n_bytes: int) -> None:
        if shutil.disk_usage(self._folder).free - n_bytes < self._reserve:
            raise OSError("the scratch disk is full")
