"""The `scribe-dist` command. It imports nothing heavy until a subcommand runs."""

import argparse
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import scribe_dist
from scribe_dist.errors import InputError, check_choice, without_credentials

ORGANISMS = "human, mouse, yeast or ecoli"
PRIORS = {
    **{name: name for name in ("organism", "eta_capture", "odds_ratio")},
    "mean_expression": "mean_expression",
    **{
        f"{name}_prior": name
        for name in ("theta", "beta", "multiplier", "zero_inflation", "overdispersion")
    },
}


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
        if message.endswith("required: source"):
            message += ", which must come before the options"
        raise InputError(f"{without_credentials(message)}. See `{self.prog} --help`.")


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
    priors = {key: options.pop(name) for name, key in PRIORS.items() if name in options}
    if command == "simulate":
        return f"Wrote {_simulate(priors, **options)}"
    if len(options["source"]) == 1:
        options["source"] = options["source"][0]
    for name, convert in [("cells", _cells), ("genes", _names), ("storage_options", _settings)]:
        if name in options:
            options[name] = convert(options[name])
    if len(options.get("n_programs", ())) == 1:
        options["n_programs"] = options["n_programs"][0]
    if (plot := options.pop("plot", None)) is not None:
        _check_plot(plot, options)
    result = getattr(scribe_dist, command)(priors=priors, **options)
    if plot is not None:
        result.plot_sweep().figure.savefig(plot, dpi=200)
    if "out" in options:
        return f"{result!r}\nSaved to {options['out']}"
    return f"{result!r}\nNothing was saved: pass --out PATH to keep the result."


def _simulate(priors: dict[str, Any], **options: Any) -> Path:
    if "organism" in priors:
        options["organism"] = priors.pop("organism")
    if "n_programs" not in options:
        return scribe_dist.simulate(priors=priors, **options)
    if priors or options.keys() - {
        "path",
        "n_cells",
        "n_genes",
        "n_programs",
        "seed",
        "progress",
        "overwrite",
    }:
        raise InputError(
            "--n-programs draws from another model, without types, datasets, capture or priors."
        )
    return scribe_dist.simulate_programs(**options)


def _check_plot(path: Path, options: dict[str, Any]) -> None:
    if isinstance(options["n_programs"], int) and options.get("restarts", 1) == 1:
        raise InputError("--plot shows a sweep: give several --n-programs, or --restarts.")
    check_choice("ending of --plot", path.suffix.lower(), (".png", ".pdf", ".svg"))
    if not os.access(path.parent, os.W_OK):
        raise InputError(f"Cannot write {path}: {path.parent} is not a writable folder.")
    if path.exists() and not options.get("overwrite"):
        raise InputError(f"{path} exists. Choose another path, or pass --overwrite.")


def _names(given: list[str]) -> list[str]:
    """@FILE stands for that file's lines, as an editor or a spreadsheet saves them."""
    names = []
    for word in given:
        if not word.startswith("@"):
            names.append(word)
            continue
        try:
            lines = Path(word[1:]).expanduser().read_text("utf-8-sig").splitlines()
        except (OSError, UnicodeError) as error:
            raise InputError(f"Cannot read {word[1:]} as UTF-8 text: {error}.") from None
        names += filter(None, (line.strip().strip(',;"').strip() for line in lines))
    return names


def _cells(given: list[str]) -> list[str] | dict[str, list[str]]:
    if "=" not in given[0] or given[0].startswith("@"):
        return _names(given)
    allowed: dict[str, list[str]] = {}
    for word in given:  # a word without = is one more value of the column before it
        if "=" in word:
            column, word = word.split("=", 1)
        allowed.setdefault(column, []).extend(_names([word]))
    return allowed


def _settings(given: list[str]) -> dict[str, str]:
    if not all("=" in word for word in given):
        raise InputError("Give --storage-options as NAME=VALUE, such as anon=true.")
    return dict(word.split("=", 1) for word in given)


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
            ("factorize", "Find gene programs by Poisson factorization."),
        ]
    }
    _simulation_options(commands["simulate"])
    for name in ("survey", "fit", "factorize"):
        _source_options(commands[name])
    for name in ("survey", "fit"):
        commands[name].switch("--variable-capture", "a capture probability per cell (default: on)")
    _fit_options(commands["fit"])
    for name in ("simulate", "fit"):
        _model_options(commands[name])
    _factor_options(commands["factorize"])
    for command in commands.values():
        command.option("--seed", "seed of all that is random (default: 0)", type=int, metavar="N")
        command.switch("--progress", "show progress on standard error (default: on)")

    known, unknown = parser.parse_known_args(argv)
    if unknown and unknown[0].startswith("-"):
        check_choice("option", unknown[0].partition("=")[0], commands[known.command].flags)
    if unknown:
        stray = without_credentials(unknown[0]).partition("=")[0]
        commands[known.command].error(f"Unexpected argument {stray!r}")
    return vars(known)


def _simulation_options(parser: Parser) -> None:
    parser.option("path", "the AnnData Zarr store to write")
    parser.option("--n-cells", "cells (default: 5000)", type=int, metavar="N")
    parser.option("--n-genes", "genes (default: 2000)", type=int, metavar="N")
    parser.option("--n-types", "cell types (default: 1)", type=int, metavar="N")
    parser.option("--n-datasets", "datasets (default: 1)", type=int, metavar="N")
    parser.option("--n-programs", "draw from so many gene programs instead", type=int, metavar="K")
    parser.option("--organism", f"{ORGANISMS} (default: human)", metavar="NAME")
    parser.option("--capture", "median capture (default: 0.02)", type=float, metavar="P")
    parser.option("--overwrite", "replace an earlier simulation", action="store_true")


def _source_options(parser: Parser) -> None:
    parser.option(
        "source", "raw UMI counts: Zarr, h5ad, h5mu or Cell Ranger's; paths or URLs", nargs="+"
    )
    parser.option("--out", "where to save the result, as a Zarr store", metavar="PATH")
    parser.option("--overwrite", "replace an earlier result at --out", action="store_true")
    parser.option(
        "--layer", "X, raw, a layer or a path in the file (default: found)", metavar="NAME"
    )
    many: dict[str, Any] = {"nargs": "+", "action": "extend"}
    parser.option(
        "--cells",
        "the cells to use: COLUMN=VALUE [VALUE ...], names, or @FILE of names",
        metavar="CHOICE",
        **many,
    )
    parser.option(
        "--genes",
        "the genes to report or factorize: names, or @FILE of names",
        metavar="NAME",
        **many,
    )
    parser.option(
        "--missing-genes",
        "in a file that lacks them: zero, unmeasured or auto (the default)",
        metavar="KIND",
    )
    parser.option(
        "--measured",
        "the obs column of datasets, and the varm table of what each measured",
        nargs=2,
        metavar=("COLUMN", "KEY"),
    )
    parser.option("--storage-options", "for URLs, such as anon=true", metavar="NAME=VALUE", **many)
    parser.option("--organism", f"{ORGANISMS} (default: read from the data)", metavar="NAME")
    parser.option(
        "--eta-capture",
        "natural log of the mRNA molecules per cell, and its sd, in place of an organism's",
        type=float,
        nargs=2,
        metavar=("LOG_TOTAL", "SD"),
    )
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
    parser.switch("--zero-inflation", "a chance of a zero for each gene (default: off)")
    parser.option(
        "--overdispersion", "none (the default), or bnb for heavier tails", metavar="KIND"
    )
    parser.option(
        "--parameterization", "mean_odds (the default), mean_prob or canonical", metavar="KIND"
    )
    for flag, whose, default in [
        ("--odds-ratio", "phi; or shared, for one phi", "gaussian"),
        ("--zero-inflation-prior", "the gate", "gaussian"),
        ("--overdispersion-prior", "omega", "horseshoe"),
        ("--mean-expression", "the datasets' means", "gaussian"),
        ("--capture-scaling-prior", "a total mRNA for each dataset", "none"),
    ]:
        parser.option(
            flag, f"gaussian, horseshoe or neg, for {whose} (default: {default})", metavar="PRIOR"
        )


def _fit_options(parser: Parser) -> None:
    parser.option(
        "--group-key",
        "the obs columns whose levels each get their own parameters",
        metavar="COLUMN",
        nargs="+",
        action="extend",
    )
    parser.option("--dataset-key", "the obs column of datasets, or file", metavar="COLUMN")
    parser.switch("--expression-anchor", "centre each gene's prior on its anchor (default: off)")
    parser.option(
        "--expression-anchor-sigma", "that prior's sd (default: 0.3)", type=float, metavar="SD"
    )


def _factor_options(parser: Parser) -> None:
    parser.option(
        "--n-programs",
        "how many to find, or several numbers to choose from",
        type=int,
        nargs="+",
        metavar="K",
        required=True,
    )
    parser.option("--restarts", "runs to take the consensus of (default: 1)", type=int, metavar="N")
    parser.option("--plot", "draw the sweep in this .png, .pdf or .svg", type=Path, metavar="FILE")
    parser.option(
        "--exposure", "library_size, capture or an obs column (default: 1)", metavar="KIND"
    )
    parser.option("--dataset-key", "the obs column of datasets, or file", metavar="COLUMN")
    for name, whose, shape in [("theta", "cell", 0.5), ("beta", "gene", 1)]:
        text = f"a Gamma's shape and rate; with no rate, one for each {whose} (default: {shape})"
        parser.option(f"--{name}-prior", text, type=float, nargs="+", metavar=("SHAPE", "RATE"))
    parser.option(
        "--multiplier-prior",
        "the shape of the datasets' multipliers (default: 4)",
        type=float,
        metavar="SHAPE",
    )
    parser.option(
        "--tolerance", "the least gain of a pass, in nats per count", type=float, metavar="GAIN"
    )
    parser.option("--max-passes", "over all the cells (default: 300)", type=int, metavar="N")
