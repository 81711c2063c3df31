"""The posterior against NUTS on the dense model; scripts in reference/ made the saved output."""

import json

import numpy as np
import pytest
from scipy.special import logit

from tests.helpers import fit
from tests.reference.case import (
    ANCHOR_SIGMAS,
    FAMILY,
    FAMILY_SAVED,
    SAVED,
    choose,
    choose_for_family,
)


@pytest.mark.parametrize("run", ANCHOR_SIGMAS)
def test_medians_and_intervals_agree_with_nuts(pbmc, run):
    nuts = json.loads(SAVED.read_text())[run]
    assert nuts["largest_r_hat"] < 1.05
    case, total_mrna = choose(pbmc)
    result = fit(
        case, priors={"eta_capture": (np.log(total_mrna), 0.5)}, expression_anchor=run == "anchored"
    )
    for name, data in [("mu", result.genes), ("phi", result.genes), ("capture", result.cells)]:
        lower, median, upper = np.array(nuts[name]["log_quantiles"])
        error = np.abs(np.log(data[name].values) - median) / nuts[name]["log_sd"]
        width = np.log(data[f"{name}_upper"] / data[f"{name}_lower"]).values / (upper - lower)
        print(f"{run} {name}: {np.median(error):.3f} sd, width ratio {np.median(width):.3f}")
        assert np.median(error) < 0.25, name
        assert np.median(np.abs(width - 1)) < 0.15, name


@pytest.mark.parametrize("run", FAMILY)
def test_each_option_agrees_with_nuts(pbmc, run):
    nuts, (case, total_mrna) = json.loads(FAMILY_SAVED.read_text())[run], choose_for_family(pbmc)
    assert nuts["largest_r_hat"] < 1.1
    priors = FAMILY[run].get("priors", {}) | {"eta_capture": (np.log(total_mrna), 0.5)}
    result = fit(case, **FAMILY[run] | {"priors": priors})
    for name, (lower, median, upper) in nuts["quantiles"].items():
        data = {"capture": result.cells, "total_mrna": result.datasets}.get(name, result.genes)
        scale, width_g = logit if name == "gate" else np.log, np.subtract(upper, lower)
        found = [scale(data[name + side].values.ravel()) for side in ("_lower", "", "_upper")]
        error = np.median(np.abs(found[1] - median) / width_g) * 2 * 1.96
        width = np.median((found[2] - found[0]) / width_g)
        print(f"{run} {name}: {error:.2f} sd, width ratio {width:.2f}")
        assert error < 0.3, name
        # A learned scale is taken at its mode, and 30 genes or 2 datasets say little of one.
        rests_on_a_scale = name in ("omega", "total_mrna") or (name, run) == (
            "phi",
            "horseshoe phi",
        )
        assert (0.6 if rests_on_a_scale else 0.85) < width < 1.15, name
