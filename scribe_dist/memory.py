"""Hand freed memory back to the system."""

import ctypes
import platform


def trim() -> None:
    """glibc keeps what each thread has freed for that thread: gigabytes, with many groups."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
