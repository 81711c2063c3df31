"""The `scribe-dist` command. It imports nothing heavy until a subcommand runs."""

import argparse
import signal
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

import scribe_dist
from scribe_dist.errors import InputError, check_choice

ORGANISMS = "human, mouse, yeast or ecoli"
PRIORS = ("organism", "eta_capture", "odds_ratio")


class Parser(argparse.ArgumentParser):
    """Leaves out what was not given, so that each default lives in the API alone."""

    def __init__(self, **settings: Any) -> None:
        self.flags: list[str] = []
        super().__init__(argument_default=argparse.SUPPRESS, allow_abbrev=False, **settings)

    def option(self, flag: str, text: str, **settings: Any) -> None:
        self.flags += self.add_argument(flag, help=text, **settings).option_strings

    def switch(self, flag: str, text: str) -> None:
        self.option(flag, text, action=argparse.BooleanOptionalAction)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See `{self.prog} --help`.")


def main(argv: Sequence[str] | None = None) -> int:
    # A batch system stops a job with SIGTERM; unwinding removes its scratch files.
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        print(_run(**_parse(argv)))
    except InputError as error:
        print(f"scribe-dist: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("scribe-dist: interrupted", file=sys.stderr)
        return 130
    finally:
        signal.signal(signal.SIGTERM, previous)
    return 0


def _run(command: str, **options: Any) -> str:
    if command == "demo":
        from scribe_dist.demo import run_demo

        return run_demo(**options)
    if command == "simulate":
        return f"Wrote {scribe_dist.simulate(**options)}"
    priors = {name: options.pop(name) for name in PRIORS if name in options}
    result = getattr(scribe_dist, command)(priors=priors, **options)
    if "out" in options:
        return f"{result!r}\nSaved to {options['out']}"
    return f"{result!r}\nNothing was saved: pass --out PATH to keep the result."


def _parse(argv: Sequence[str] | None) -> dict[str, Any]:
    parser = Parser(prog="scribe-dist", description=scribe_dist.__doc__)
    parser.add_argument("--version", action="version", version=scribe_dist.__version__)
    subparsers = parser.add_subparsers(dest="command", required=True)
    commands = {
        name: subparsers.add_parser(name, help=text, description=text)
        for name, text in [
            ("demo", "Simulate a small atlas, fit it, and show how well the truth came back."),
            ("simulate", "Write a simulated atlas with its true parameters."),
            ("survey", "Check the counts, and take library sizes, gene statistics and anchors."),
            ("fit", "Infer each gene's expression and overdispersion, and each cell's capture."),
        ]
    }
    _simulation_options(commands["simulate"])
    _survey_options(commands["survey"])
    _survey_options(commands["fit"])
    _model_options(commands["fit"])
    for command in commands.values():
        command.option("--seed", "seed of all that is random (default: 0)", type=int, metavar="N")
        command.switch("--progress", "show progress on standard error (default: on)")

    known, unknown = parser.parse_known_args(argv)
    if unknown and unknown[0].startswith("-"):
        check_choice("option", unknown[0].partition("=")[0], commands[known.command].flags)
    if unknown:
        commands[known.command].error(f"Unexpected argument {unknown[0]!r}")
    return vars(known)


def _simulation_options(parser: Parser) -> None:
    parser.option("path", "the AnnData Zarr store to write")
    parser.option("--n-cells", "cells (default: 5000)", type=int, metavar="N")
    parser.option("--n-genes", "genes (default: 2000)", type=int, metavar="N")
    parser.option("--n-types", "cell types (default: 1)", type=int, metavar="N")
    parser.option("--organism", f"{ORGANISMS} (default: human)", metavar="NAME")
    parser.option("--capture", "median capture (default: 0.02)", type=float, metavar="P")
    parser.option("--overwrite", "replace an earlier simulation", action="store_true")


def _survey_options(parser: Parser) -> None:
    parser.option("source", "an AnnData Zarr store of raw UMI counts")
    parser.option("--out", "where to save the result, as a Zarr store", metavar="PATH")
    parser.option("--overwrite", "replace an earlier result at --out", action="store_true")
    parser.option("--layer", "X (the default), raw, or a layer's name", metavar="NAME")
    parser.option("--organism", f"{ORGANISMS} (default: read from the data)", metavar="NAME")
    parser.option(
        "--eta-capture",
        "natural log of the mRNA molecules per cell, and its sd, in place of an organism's",
        type=float,
        nargs=2,
        metavar=("LOG_TOTAL", "SD"),
    )
    parser.switch("--variable-capture", "a capture probability per cell (default: on)")
    parser.option(
        "--min-counts",
        "least library size of a cell (default: 1, or the knee in raw droplets)",
        type=int,
        metavar="N",
    )
    parser.option(
        "--client", "a Dask scheduler, or its .json file (default: this machine)", metavar="ADDRESS"
    )


def _model_options(parser: Parser) -> None:
    parser.option("--odds-ratio", "gaussian (the default), or shared for one phi", metavar="PRIOR")
    parser.switch("--expression-anchor", "centre each gene's prior on its anchor (default: off)")
    parser.option(
        "--expression-anchor-sigma", "that prior's sd (default: 0.3)", type=float, metavar="SD"
    )
