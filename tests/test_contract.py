"""What the engine relies on, asked of every model. A new model is one more row."""

import pickle
from functools import partial

import jax
import numpy as np
import pytest
from scipy import sparse

from scribe_dist.anchors.scale import Scale
from scribe_dist.models.nb.design import Design
from scribe_dist.models.nb.model import NegativeBinomial
from scribe_dist.models.poisson import prediction
from scribe_dist.models.poisson.factors import Prior
from scribe_dist.models.poisson.genes import Layout, Priors
from scribe_dist.models.poisson.model import Factorization
from scribe_dist.models.poisson.start import guesses
from tests.steps import added, cells_of, statistics_of

pytestmark = pytest.mark.usefixtures("float64")


def negative_binomial(total_mrna=200_000, sigma=0.5, **options):
    def make(counts):
        design, scale = Design(**options), Scale(total_mrna, sigma, "", None, "")
        model = NegativeBinomial.for_atlas(design, scale, statistics_of(counts))
        return model, None, model.cell_variables, len(design.group_s)

    return make


def factorization(counts):
    layout = Layout(np.ones((counts.shape[1], 1), bool), np.zeros(1, int))
    priors = Priors(Prior(0.5, 0, True), Prior(1, 0, True), Prior(4, 4, False))
    (guess,) = guesses(layout, priors, [(3, 0)], 0, cells_of(counts))
    return Factorization(counts.shape[1], 100), guess, prediction.cell_variables, 1


MODELS = {
    "nb": negative_binomial(),
    "nb, anchored": negative_binomial(anchor_sigma=0.3),
    "nb, shared phi": negative_binomial(odds_ratio="shared"),
    "nb, fixed capture": negative_binomial(sigma=0.0),
    "nb, no capture": negative_binomial(total_mrna=None, sigma=0.0),
    "horseshoe phi": negative_binomial(odds_ratio="horseshoe"),
    "neg phi, canonical": negative_binomial(odds_ratio="neg", canonical=True),
    "zinb": negative_binomial(zero_inflation="gaussian"),
    "bnb": negative_binomial(overdispersion="horseshoe"),
    "groups": negative_binomial(group_s=np.arange(2), dataset_s=np.zeros(2, int)),
    "scaled datasets": negative_binomial(
        mean_expression="horseshoe",
        capture_scaling="gaussian",
        group_s=np.zeros(2, int),
        dataset_s=np.arange(2),
    ),
    "all at once": negative_binomial(
        zero_inflation="gaussian",
        overdispersion="horseshoe",
        mean_expression="gaussian",
        anchor_sigma=0.3,
        group_s=np.array([0, 0, 1]),
        dataset_s=np.array([0, 1, 1]),
    ),
    "poisson factorization": factorization,
}


@pytest.fixture(params=MODELS)
def started(request, adata):
    model, previous, cell_variables, n_strata = MODELS[request.param](adata.X)
    state = model.start(statistics_of(adata.X, n_strata), previous)
    return model, state, cell_variables, partial(cells_of, n_strata=n_strata)


def test_a_summary_adds_over_any_split_of_the_cells(started, adata):
    model, state, _, cells_of = started
    shared = model.broadcast(state)
    whole, own = model.local_step(shared, cells_of(adata.X), None)
    splits = np.split(np.arange(adata.n_obs), [1, 700])
    summaries, pieces = zip(
        *(model.local_step(shared, cells_of(adata.X[rows], rows), None) for rows in splits),
        strict=True,
    )
    total = added(*summaries)
    assert total.keys() == whole.keys()
    for name, value in added(whole).items():
        np.testing.assert_allclose(
            total[name], value, atol=1e-5 * np.abs(value).max(), err_msg=name, strict=True
        )
    for name, value in own.items():
        np.testing.assert_allclose(np.concatenate([piece[name] for piece in pieces]), value)


def test_steps_are_pure_and_their_state_travels(started, adata):
    model, state, _, cells_of = started
    saved = pickle.dumps((model, state))

    def one_round(model, state):
        summary = model.local_step(model.broadcast(state), cells_of(adata.X), None)[0]
        leaves = jax.tree.leaves(model.global_step(state, added(summary)))
        return [leaf.data if sparse.issparse(leaf) else leaf for leaf in leaves]

    first = one_round(model, state)
    assert not any(isinstance(leaf, jax.Array) for leaf in first)
    np.testing.assert_equal(one_round(model, state), first)
    np.testing.assert_equal(one_round(*pickle.loads(saved)), first)


def test_rounds_climb_and_settle_on_a_proper_posterior(started, adata):
    model, state, cell_variables, cells_of = started
    cells, own, reports = cells_of(adata.X), None, []
    limit = 12 if isinstance(model, NegativeBinomial) else model.max_passes
    while len(reports) < limit and (not reports or reports[-1].movement > 1):
        summary, own = model.local_step(model.broadcast(state), cells, own)
        state, report = model.global_step(state, added(summary))
        reports.append(report)
    assert reports[-1].movement <= 1
    assert np.diff([report.elbo for report in reports]).min(initial=0) > -1

    genes, _, shared = model.conclude(state, added(summary))
    kept, lost = (cell_variables(shared, cells, each) for each in (own, None))
    for variables, axis, length in [(genes, -1, adata.n_vars), (kept, 0, adata.n_obs)]:
        for name, values in variables.items():
            assert values.shape[axis] == length
            assert np.isfinite(values).all()
            assert (variables.get(f"{name}_lower", values) <= values).all()
            assert (values <= variables.get(f"{name}_upper", values)).all()
    for name in (name for name in kept if f"{name}_lower" in kept):
        is_inside = (kept[f"{name}_lower"] <= lost[name]) & (lost[name] <= kept[f"{name}_upper"])
        assert is_inside.mean() > 0.99, name
