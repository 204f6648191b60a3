"""Landmarks: the random subset of rows to which a quadratic-cost method is fitted in large data."""

import numpy as np

from embeddings.arrays import IntArray

MAX_EXACT_ROWS = 2000


def needs_landmarks(n_rows: int) -> bool:
    return n_rows > MAX_EXACT_ROWS


def count_landmarks(n_rows: int) -> int:
    return min(n_rows, MAX_EXACT_ROWS)


def draw_landmarks(n_rows: int, seed: int) -> IntArray:
    """Return sorted row indices that depend only on `seed`, not on labels or features."""
    rng = np.random.default_rng([seed, *b"landmarks"])
    return np.sort(rng.choice(n_rows, count_landmarks(n_rows), replace=False))
