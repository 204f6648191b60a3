"""Synthetic populations with heavy-tailed targets, or with two feature sets to combine."""

import numpy as np
import pandas as pd
from populations import CLASSES, FEATURES, N_FACTORS, N_FEATURES

CLINICAL = ["c0", "c1", "c2"]
_COMBINED = {
    "features": {"all": {"combine": ["mri", "clinical"]}, "mri": FEATURES, "clinical": CLINICAL},
    "include": [],
}
# The study's `data` options, by kind of population.
STRESS_OPTIONS = {"lognormal": {}, "heavy-tailed": {}, "adjusting": _COMBINED, "useless": _COMBINED}
N_NEW_SUBJECTS = 10_000  # the true R² of a heavy-tailed target converges slowly


def draw_stress_cohort(
    kind: str, strength: float, n_subjects: int, seed: int
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return a cohort and new subjects, whose target depends on one latent factor by `strength`.

    `lognormal` is the exponential of a standard normal outcome, and `heavy-tailed` has t noise with
    three degrees of freedom. The others have two classes, and clinical columns that are unrelated
    to the class. In `adjusting`, the first of those moves the same factor as the class does.
    """
    rng = np.random.default_rng(seed)
    n_rows = n_subjects + N_NEW_SUBJECTS
    loadings = rng.normal(size=(N_FACTORS, N_FEATURES)) / np.sqrt(N_FACTORS)
    factors, clinical = rng.normal(size=(n_rows, N_FACTORS)), rng.normal(size=(n_rows, 3))
    signal = strength * factors[:, 0]
    if kind == "lognormal":
        target = np.exp((signal + rng.normal(size=n_rows)) / np.hypot(strength, 1))
    elif kind == "heavy-tailed":
        target = signal + rng.standard_t(3, n_rows)
    else:
        labels = np.arange(n_rows) % 2
        factors[:, 0] += strength * labels + 3 * clinical[:, 0] * (kind == "adjusting")
        target = CLASSES[labels]
    table = pd.DataFrame(factors @ loadings + rng.normal(size=(n_rows, N_FEATURES)))
    table = table.set_axis(FEATURES, axis=1).assign(dx=target)
    if STRESS_OPTIONS[kind]:
        table[CLINICAL] = clinical
    ids = [f"P{index}x" for index in range(n_subjects)]
    return table[:n_subjects].assign(id=ids, subject=ids), table[n_subjects:]
