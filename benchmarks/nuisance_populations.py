"""Synthetic populations in which a nuisance variable predicts the label."""

import numpy as np
import pandas as pd

N_FEATURES, N_TIED = 16, 4
FEATURES = [f"m{index}" for index in range(N_FEATURES)]
AGE_DIFFERENCE = 1.6  # between the classes, in standard deviations
N_SITES, N_NEW_SITES = 6, 100
# The options of `data` that a study of each kind of population declares.
DATA_OPTIONS = {
    "zero-inflated": {"confounds": ["age"]},
    "ordinal": {"confounds": ["age"]},
    "ordinal-sites": {"site": "site", "harmonize": True},
    "age-effect": {"confounds": ["age"]},
    "continuous": {"confounds": ["age"]},
    "missing": {},
    "site-common": {"site": "site"},
    "site-specific": {"site": "site"},
}


def draw_subjects(kind: str, strength: float, sizes, seed: int, is_new=False) -> pd.DataFrame:
    """Return subjects of the population for `seed`. `sizes` is by class; one size is regression.

    `strength` is the label's effect on the features at equal nuisance variables. In `age-effect`,
    age has a nonlinear effect that regression cannot remove. In `site-specific`, each site adds a
    label effect in a direction of its own, and subjects that are `is_new` come from other sites.
    """
    rng = np.random.default_rng([seed, is_new])
    labels = np.repeat(np.arange(len(sizes)), sizes)
    n_rows, is_regression = len(labels), len(sizes) == 1
    outcome = rng.normal(0, 0.5, n_rows) if is_regression else labels - 0.5
    age = AGE_DIFFERENCE * outcome + rng.normal(size=n_rows)
    values = rng.normal(size=(n_rows, N_FEATURES))
    values[:, -4:] += strength / 2 * outcome[:, None]
    sites = rng.integers(N_NEW_SITES if is_new else N_SITES, size=n_rows)
    if kind == "zero-inflated":
        values[:, :N_TIED] = np.exp(values[:, :N_TIED]) * (rng.random((n_rows, N_TIED)) > 0.85)
    elif kind == "age-effect":
        values[:, : 2 * N_TIED] += 0.5 * age[:, None] + np.tanh(2 * age)[:, None]
    elif kind == "missing":
        values[rng.random(values.shape) < np.where(outcome > 0, 0.15, 0.02)[:, None]] = np.nan
    elif kind == "site-specific":
        directions = rng.normal(size=(sites.max() + 1, N_FEATURES)) / np.sqrt(N_FEATURES)
        values += 2.5 * outcome[:, None] * directions[sites]
    if kind.startswith("ordinal"):
        values[:, : 2 * N_TIED] = np.digitize(values[:, : 2 * N_TIED], [0, 0.8, 1.5])
    if kind == "ordinal-sites":
        sites = np.digitize(age, [-0.6, 0.6])
        values[:, 2 * N_TIED :] += 0.5 * sites[:, None]
    ids = [f"P{index}x" for index in range(n_rows)]
    table = pd.DataFrame(values, columns=FEATURES).assign(
        id=ids,
        subject=ids,
        dx=outcome if is_regression else np.array(["CN", "AD"])[labels],
        age=70 + 6 * age,
        site=[f"centre {site}" for site in sites],
    )
    # An undeclared age or site would be detected, and bring a guard of its own.
    options = DATA_OPTIONS[kind]
    unused = {"age", "site"} - {options.get("site"), *options.get("confounds", [])}
    return table.drop(columns=list(unused))
