import numpy as np
import pytest

from trials.inference import tails
from trials.targets import RegressionTarget, regression


def simulate_r2_intervals(is_lognormal, n_subjects=80, n_cohorts=400):
    """Return the coverage and mean width of R²'s interval for a fixed linear predictor."""
    rng, correlation = np.random.default_rng(0), 0.9
    # For y = exp(z), cov(x, y) = ρ √e and var(y) = e (e − 1).
    mean, slope = (np.exp(0.5), correlation * np.exp(0.5)) if is_lognormal else (0, correlation)
    expected = slope**2 / (np.e * (np.e - 1) if is_lognormal else 1)
    bounds = []
    for x, noise in rng.normal(size=(n_cohorts, 2, n_subjects)):
        z = correlation * x + np.sqrt(1 - correlation**2) * noise
        metrics = RegressionTarget(np.exp(z) if is_lognormal else z).validate_predictions(
            np.arange(n_subjects), mean + slope * x, np.zeros((n_subjects, 2))
        )
        bounds.append((metrics["r2_low"], metrics["r2_high"]))
    low, high = np.transpose(bounds)
    return np.mean((low <= expected) & (expected <= high)), np.mean(high - low)


def test_lognormal_target_is_covered_and_gaussian_interval_stays_narrow(monkeypatch):
    coverage, width = simulate_r2_intervals(True)[0], simulate_r2_intervals(False)[1]
    monkeypatch.setattr(regression, "compute_tail_weight", lambda *_: 0.0)
    assert simulate_r2_intervals(True)[0] < 0.9 < 0.94 < coverage
    assert width < 1.15 * simulate_r2_intervals(False)[1]


@pytest.mark.parametrize("metric", ["r2", "r", "mae"])
def test_light_tails_leave_the_interval_unchanged(metric):
    values = np.linspace(0, 1, 50)
    weight = tails.compute_tail_weight(values, np.zeros(50), 50)
    assert tails.widen_for_tails(metric, 0.5, 0.3, 0.6, weight) == pytest.approx((0.3, 0.6))
