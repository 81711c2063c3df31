"""Where a fit begins: the survey's moments."""

import numpy as np

from scribe_dist.anchors.scale import Scale, mean_anchors
from scribe_dist.anchors.statistics import Statistics
from scribe_dist.models.families import POINT_VARIANCE, SHARED, Learned
from scribe_dist.models.nb.belief import Belief, Group
from scribe_dist.models.nb.design import EXTRA_LOCATION, Design
from scribe_dist.models.nb.deviations import Deviations
from scribe_dist.models.nb.levels import Levels
from scribe_dist.models.nb.likelihood import Gaussian
from scribe_dist.models.nb.shifts import Totals
from scribe_dist.models.padding import padded
from scribe_dist.models.sites import Normal

# Wide priors, since a narrow one is a local optimum even where some genes are far from the rest.
EXTRA, EXTRA_SCALE, DEVIATION_SCALE, TOTAL_SCALE = 0.02, 1.5, 0.5, 0.3


def by_moments(design: Design, scale: Scale, statistics: Statistics, share_s: np.ndarray) -> Belief:
    informs_g = padded(statistics.total_counts_g) > 0
    anchor_g = padded(mean_anchors(statistics, scale)[0], mode="minimum")
    log_phi_g, centre = _log_phi(statistics, scale, np.log(anchor_g))
    is_shared, n_genes = design.odds_ratio == SHARED, len(anchor_g)
    shape_eg = [np.full(n_genes, centre) if is_shared else log_phi_g]
    shape_eg += [np.full(n_genes, EXTRA)] * len(design.extras)

    q = []
    for stratum in statistics.strata or [statistics]:
        total_g, log_mu_g = padded(stratum.total_counts_g), np.log(anchor_g)
        if statistics.strata:  # half a count's worth of the atlas's mean
            log_mu_g = np.log((total_g + 0.5) / (padded(scale.exposure(stratum)) + 0.5 / anchor_g))
        variance_g = 1 / (padded(stratum.n_measuring_g, "edge") + 1) + 0.5 / (total_g + 1)
        covariance_22g = np.diag([1, POINT_VARIANCE if is_shared else 1])[:, :, None] * variance_g
        q.append(Gaussian(np.array([log_mu_g, *shape_eg]), covariance_22g))

    points = [
        np.linalg.inv(design.to_stratum) @ sum(share_s[s] * q[s].mean_dg for s in members)
        for members in design.members
    ]
    is_apart = design.canonical and design.is_warped
    levels = Levels.near(np.array([each[0] + is_apart * each[1] for each in points]), informs_g)
    odds, *extras = design.shapes.values()
    hypers = [odds.start(centre, 1), *(each.start(EXTRA_LOCATION, EXTRA_SCALE) for each in extras)]
    groups = []
    for point_dg in points:
        level = (point_dg[0], 1) if is_apart else levels.first_prior(point_dg[0])
        normals = [level, (centre, POINT_VARIANCE if is_shared else 1)]
        normals += [(EXTRA, EXTRA)] * len(extras)
        prior = Normal(
            *(
                np.array([each + np.zeros(n_genes) for each in side])
                for side in zip(*normals, strict=True)
            )
        )
        odds_2g = np.array([point_dg[1], np.ones(n_genes)]) if is_apart else None
        groups.append(Group(point_dg, prior, [Learned(each, 1.0) for each in hypers], odds_2g))

    deviations, totals = None, Totals(np.zeros(0), np.zeros(3), np.zeros(0))
    if family := design.deviations:
        variance_g = np.full(
            n_genes, DEVIATION_SCALE**2 if design.compares_datasets else POINT_VARIANCE
        )
        deviations = Deviations(family.start(0, DEVIATION_SCALE), variance_g, 0 * variance_g)
    if family := design.totals:
        zero_d = np.zeros(design.dataset_s.max() + 1)
        totals = Totals(zero_d, family.start(0, TOTAL_SCALE), zero_d + TOTAL_SCALE**2)
    return Belief(q, np.zeros(len(q)), groups, levels, deviations, totals)


def _log_phi(
    statistics: Statistics, scale: Scale, log_mu_g: np.ndarray
) -> tuple[np.ndarray, float]:
    """Of each gene, and of the typical one."""
    capture_n, total_g = scale.capture(statistics), padded(statistics.total_counts_g)
    mean_g = (total_g + 0.5) / padded(statistics.n_measuring_g, "edge")
    excess_g = (padded(statistics.variance_g) - mean_g) / mean_g**2
    inverse_r_g = (1 + excess_g) * capture_n.mean() ** 2 / np.mean(capture_n**2) - 1
    log_phi_g = -np.log(inverse_r_g.clip(0.02, 1e4)) - log_mu_g
    # Moments say little of a rare gene, which starts near the well-counted ones.
    trust_g = total_g / (total_g + 100) * (inverse_r_g > 0.02)
    centre = np.average(log_phi_g, weights=trust_g**2 + 1e-9 * (total_g > 0))
    return centre + trust_g * (log_phi_g - centre), centre
