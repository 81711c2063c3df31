"""`Fit.sample`."""

import numpy as np
import pytest
import xarray as xr
from scipy import stats

import scribe_dist
from scribe_dist import InputError
from tests.family import fit_human, simulated
from tests.helpers import log_sd


def assert_as_reported(draws, data, names):
    for name in names:
        for side, level in [("_lower", 0.025), ("", 0.5), ("_upper", 0.975)]:
            error = np.log(draws[name].quantile(level, ["chain", "draw"]) / data[name + side])
            assert np.abs(error / log_sd(data, name)).max() < 0.25, name + side


def test_draws_have_the_reported_intervals_and_share_one_scale(fitted, tmp_path):
    fitted.save(tmp_path / "fit.zarr")
    top = fitted.genes.mu.to_series().nlargest(20).index
    tree = scribe_dist.load(tmp_path / "fit.zarr").sample(
        4_000, genes=top, cells=["cell0", "cell1"]
    )
    draws = tree["posterior"].to_dataset()
    assert draws.mu.dims == ("chain", "draw", "gene")
    assert_as_reported(draws, fitted.genes, ["mu", "phi", "r", "p"])
    assert_as_reported(draws, fitted.cells, ["capture"])
    # The counts fix mu x capture, so the scale raises all means and lowers all captures.
    log_mu = np.log(draws.mu).mean("gene")
    halves = [np.log(draws.mu[0, :, half::2]).mean("gene") for half in (0, 1)]
    assert np.cov(halves)[0, 1] == pytest.approx(0.5**2 / 1_200, rel=0.1)
    assert xr.corr(log_mu, np.log(draws.capture[..., 0])) < -0.3
    xr.testing.assert_identical(fitted.sample(4_000, genes=top, cells=["cell0", "cell1"]), tree)


def test_groups_datasets_and_extras_are_drawn_too(tmp_path):
    options = {"zero_inflation": True, "overdispersion": "bnb"}
    adata = simulated(tmp_path, n_types=3, n_datasets=3, capture=0.003, **options)
    result = fit_human(adata, group_key="cell_type", dataset_key="dataset", **options)
    draws = result.sample(4_000, genes=adata.var_names[:5], cells=adata.obs_names[::400])[
        "posterior"
    ]
    assert draws["mu_dataset"].dims == ("chain", "draw", "group", "dataset", "gene")
    assert_as_reported(draws, result.genes, ["mu", "mu_dataset", "phi", "gate", "omega"])
    assert_as_reported(draws, result.cells, ["capture"])
    assert (draws["composition"] == 0).mean() == pytest.approx(
        draws["gate"].mean().item(), abs=0.03
    )
    np.testing.assert_allclose(
        result.sample(5)["posterior"]["composition"].sum("gene"), 1, rtol=1e-3
    )


def test_under_a_shared_phi_a_composition_is_dirichlet(tmp_path):
    result = fit_human(simulated(tmp_path, planted={"phi": 0.002}), priors={"odds_ratio": "shared"})
    r_g = result.genes.r.to_series()
    draws = result.sample(4_000, genes=r_g.nlargest(3).index)["posterior"]
    np.testing.assert_allclose(draws["phi"][0, :, 0], draws["phi"][0, :, 2], rtol=1e-4)
    for gene in draws["gene"].values:
        law = stats.beta(r_g[gene], r_g.sum() - r_g[gene])
        assert stats.kstest(draws["composition"].sel(gene=gene)[0], law.cdf).pvalue > 0.01


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"cells": {"a": 1}}, "mask or a list"),
        ({"n": 0}, "at least 1"),
        ({"genes": ["gen1"]}, "Did you mean 'gene1'"),
        ({"n": 10**6}, "limit"),
    ],
)
def test_a_wrong_request_names_its_mend(fitted, arguments, message):
    with pytest.raises(InputError, match=message):
        fitted.sample(**arguments)
