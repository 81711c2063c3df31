"""What the engine relies on, asked of every model. A new model is one more row."""

import pickle

import jax
import numpy as np
import pytest

from scribe_dist.anchors.scale import Scale
from scribe_dist.models.nb.model import NegativeBinomial
from tests.steps import cells_of, statistics_of

pytestmark = pytest.mark.usefixtures("float64")


def negative_binomial(total_mrna=200_000, sigma=0.5, shared_phi=False, anchor_sigma=None):
    scale = Scale(total_mrna, sigma, "", None, "")
    return lambda counts: NegativeBinomial.for_atlas(counts, scale, shared_phi, anchor_sigma)


MODELS = {
    "nb": negative_binomial(),
    "nb, anchored": negative_binomial(anchor_sigma=0.3),
    "nb, shared phi": negative_binomial(shared_phi=True),
    "nb, fixed capture": negative_binomial(sigma=0.0),
    "nb, no capture": negative_binomial(total_mrna=None, sigma=0.0),
}


@pytest.fixture(params=MODELS)
def started(request, adata):
    statistics = statistics_of(adata.X)
    model = MODELS[request.param](statistics)
    return model, model.start(statistics, None)


def test_a_summary_adds_over_any_split_of_the_cells(started, adata):
    model, state = started
    shared = model.broadcast(state)
    whole, per_cell = model.local_step(shared, cells_of(adata.X))
    splits = np.split(np.arange(adata.n_obs), [1, 700])
    summaries, pieces = zip(
        *(model.local_step(shared, cells_of(adata.X[rows])) for rows in splits), strict=True
    )
    for name, value in whole.items():
        added = sum(summary[name] for summary in summaries)
        assert np.shape(summaries[0][name]) == np.shape(value)
        np.testing.assert_allclose(added, value, atol=1e-5 * np.abs(value).max(), err_msg=name)
    for name, value in per_cell.items():
        np.testing.assert_allclose(np.concatenate([piece[name] for piece in pieces]), value)


def test_steps_are_pure_and_their_state_travels(started, adata):
    model, state = started
    saved = pickle.dumps((model, state))

    def one_round(model, state):
        summary = model.local_step(model.broadcast(state), cells_of(adata.X))[0]
        return jax.tree.leaves(model.global_step(state, summary))

    first = one_round(model, state)
    assert not any(isinstance(leaf, jax.Array) for leaf in first)
    np.testing.assert_equal(one_round(model, state), first)
    np.testing.assert_equal(one_round(*pickle.loads(saved)), first)


def test_rounds_climb_and_settle_on_a_proper_posterior(started, adata):
    model, state = started
    cells, reports = cells_of(adata.X), []
    while len(reports) < 12 and (not reports or reports[-1].movement > 1):
        summary, per_cell = model.local_step(model.broadcast(state), cells)
        state, report = model.global_step(state, summary)
        reports.append(report)
    assert reports[-1].movement <= 1
    assert np.diff([report.elbo for report in reports]).min(initial=0) > -1

    genes, _, shared = model.conclude(state, summary)
    per_cell = model.cell_variables(shared, per_cell)
    for variables, length in [(genes, adata.n_vars), (per_cell, adata.n_obs)]:
        for name, values in variables.items():
            assert values.shape == (length,)
            assert np.isfinite(values).all()
            assert (variables.get(f"{name}_lower", values) <= values).all()
            assert (values <= variables.get(f"{name}_upper", values)).all()
