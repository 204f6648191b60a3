"""Synthetic populations whose truth is known. Their scores are no evidence about any disease."""

import numpy as np
import pandas as pd

N_FEATURES, N_FACTORS = 40, 10
FEATURES = [f"m{index}" for index in range(N_FEATURES)]
CLASSES = np.array(["CN", "AD", "MCI"])


def draw_population(kind: str, strength: float, sizes, visits: int, seed: int) -> pd.DataFrame:
    """Return subjects of the population for `seed`. `sizes` is by class; one size is regression.

    `linear` moves the classes apart along latent factors. In `curved`, the second class lies on
    a line between two clusters of the first, of which the far one holds the share `strength`.
    """
    rng = np.random.default_rng(seed)
    loadings = rng.normal(size=(N_FACTORS, N_FEATURES)) / np.sqrt(N_FACTORS)
    labels = np.repeat(np.arange(len(sizes)), sizes)
    factors = rng.normal(size=(len(labels), N_FACTORS))
    outcome = strength * factors[:, 0] + rng.normal(size=len(labels))
    if kind == "curved":
        clusters = np.where(rng.random(len(labels)) < strength, 1, -1) * (labels == 0)
        factors *= 0.5
        factors[:, 0] = 4 * clusters + rng.normal(0, 0.8, len(labels))
    else:
        factors[np.arange(len(labels)), labels] += strength / np.sqrt(2) * (len(sizes) > 1)
    values = (factors @ loadings + rng.normal(size=(len(labels), N_FEATURES))).repeat(visits, 0)
    if visits > 1:
        values += rng.normal(0, 0.4, values.shape)
    table = pd.DataFrame(values, columns=FEATURES)
    return table.assign(
        id=[f"scan{index}x" for index in range(len(table))],
        subject=np.repeat([f"P{index}" for index in range(len(labels))], visits),
        dx=(CLASSES[labels] if len(sizes) > 1 else outcome).repeat(visits),
    )
