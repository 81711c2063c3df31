"""The posterior against NUTS on the dense model; reference/run_nuts.py made the saved output."""

import json

import numpy as np
import pytest

from tests.helpers import fit
from tests.reference.case import ANCHOR_SIGMAS, SAVED, choose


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
