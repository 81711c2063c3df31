"""Set up the project's environment with nothing but Python, and run one job in it.

    python3 dev.py demo         simulate a small atlas, fit it, and compare with the truth
    python3 dev.py test         the tests; further arguments go to pytest
    python3 dev.py lint         ruff, mypy and import-linter
    python3 dev.py benchmark    the timings in docs/benchmarks.md

The environment is `.venv`. UV_PYTHON chooses its Python, and UV_PROJECT_ENVIRONMENT another folder.
"""

import shutil
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
JOBS = {
    "demo": [["--no-dev", "scribe-dist", "demo"]],
    "test": [["pytest"]],
    "lint": [["ruff", "check"], ["ruff", "format", "--check"], ["mypy"], ["lint-imports"]],
    "benchmark": [["--group", "reference", "python", "-m", "benchmarks"]],
}


def uv() -> str:
    """The installer, in a small environment of its own."""
    home = ROOT / ".venv-uv"
    programs = home / ("Scripts" if sys.platform == "win32" else "bin")
    if not shutil.which("uv", path=str(programs)):
        venv.create(home, with_pip=True, clear=True)
        install = ["-m", "pip", "install", "--quiet", "--disable-pip-version-check", "uv"]
        subprocess.run([programs / "python", *install], check=True)
    return str(programs / "uv")


def main(job: str = "", *arguments: str) -> int:
    if job not in JOBS:
        print(__doc__)
        return 0 if job in ("-h", "--help") else 2
    for command in JOBS[job]:
        if status := subprocess.call([uv(), "run", "--frozen", *command, *arguments], cwd=ROOT):
            return status
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
