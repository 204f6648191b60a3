"""An exact permutation test of association between the features and the target.

The statistics need no search, so each permutation recomputes them with a few matrix products. They
detect dense, sparse and nonlinear signals, and the test statistic is the smallest of their
p-values.
"""

from collections.abc import Callable

import numpy as np
import scipy

from trials.dataset import FloatArray, IntArray
from trials.families.featurewise import NormalScores
from trials.model_selection.joint import create_fold
from trials.model_selection.splits import LabelPermuter, create_rng
from trials.preprocessing.correction import center_by_group
from trials.problem import SearchProblem

N_ASSOCIATION_PERMUTATIONS = 999
N_LANDMARKS = 300
CHUNK_CELLS = 2**22


def compute_association_p_value(problem: SearchProblem) -> float:
    """Return the p-value from permuting labels between subjects of equal nuisance variables."""
    source_rows = problem.permuter.source_rows  # subjects must have equal weight
    dataset, target = problem.dataset.take(source_rows), problem.target.take(source_rows)
    strata = np.zeros(len(source_rows), np.int64)
    if problem.strata is not None:
        strata = problem.strata[source_rows]
    covariates = np.zeros((len(source_rows), 0))
    if problem.nuisance is not None:
        covariates = problem.nuisance.covariates[source_rows]
    permuter = LabelPermuter(dataset.subjects, target.values, strata)
    rng = create_rng(problem.protocol.seed, dataset.subjects, "signal")
    rows = create_fold(dataset, np.arange(len(source_rows)), np.arange(0), 0).train_rows
    scales = rows.std(axis=0).round(9)  # 1, except for the parts of a combined set
    compute_statistics = _build_statistics(
        NormalScores.from_rows(rows).transform(rows) * scales, strata, covariates, rng
    )
    responses = target.compute_responses()[0]
    chunk_size = max(1, CHUNK_CELLS // max(rows.shape) // responses.shape[1])
    chunks = [compute_statistics(responses[None])]
    for start in range(0, N_ASSOCIATION_PERMUTATIONS, chunk_size):
        permutations = [
            permuter.draw_permutation(rng)
            for _ in range(min(chunk_size, N_ASSOCIATION_PERMUTATIONS - start))
        ]
        chunks.append(compute_statistics(responses[np.array(permutations)]))
    # Rounding preserves ties where a permutation changes nothing.
    statistics = (np.concatenate(chunks) / len(rows) ** 2).round(11)
    ranks = np.sort(scipy.stats.rankdata(-statistics, "max", axis=0), axis=1)
    # The best rank orders the permutations, and the mean rank only breaks ties.
    keys = ranks[:, 0] + ranks.mean(axis=1) / (N_ASSOCIATION_PERMUTATIONS + 2)
    return float(np.mean(keys <= keys[0]))


def _build_statistics(
    rows: FloatArray, strata: IntArray, covariates: FloatArray, rng: np.random.Generator
) -> Callable[[FloatArray], FloatArray]:
    """Return a function that maps responses (n, n_rows, n_scores) to statistics (n, 5)."""
    rows = _remove_nuisance(rows.copy(), strata, covariates)
    axes, spectrum = _compute_components(rows)
    landmarks = rows[rng.permutation(len(rows))[:N_LANDMARKS]]
    kernel = -2 * rows @ landmarks.T  # in place from here, since each copy is 2 kB a row
    kernel += (rows**2).sum(axis=1)[:, None]
    kernel += (landmarks**2).sum(axis=1)
    kernel /= -(kernel.mean() or 1)
    kernel_axes, kernel_spectrum = _compute_components(
        _remove_nuisance(np.exp(kernel, out=kernel), strata, covariates)
    )
    # Spectral filters: weak ridge, strong ridge, and one that favours the leading components.
    filters = np.column_stack([spectrum / (spectrum + 0.3), spectrum, spectrum**2])
    unit_columns = rows / np.linalg.norm(rows, axis=0).clip(1e-9)

    def compute_statistics(responses: FloatArray) -> FloatArray:
        n_permutations, n_rows, n_scores = responses.shape
        flat = responses.transpose(0, 2, 1).reshape(-1, n_rows)
        flat = flat * np.sqrt(n_rows / (flat**2).sum(axis=1, keepdims=True).clip(1e-300))

        def project(directions: FloatArray) -> FloatArray:
            return ((flat @ directions) ** 2).reshape(n_permutations, n_scores, -1).sum(axis=1)

        return np.column_stack(
            [
                project(axes) @ filters,
                project(kernel_axes) @ np.sqrt(kernel_spectrum),
                project(unit_columns).max(axis=1),
            ]
        )

    return compute_statistics


def _remove_nuisance(rows: FloatArray, strata: IntArray, covariates: FloatArray) -> FloatArray:
    """Regress `strata` and `covariates` out of `rows` in place, and return them.

    The covariates still vary within a stratum, and a strong one still predicts the label there.
    """
    for stratum in np.unique(strata):
        members = np.flatnonzero(strata == stratum)
        index = slice(None) if len(members) == len(rows) else members  # a slice needs no copy
        rows[index] -= rows[index].mean(axis=0)
    if covariates.shape[1]:
        axes, _ = _compute_components(center_by_group(covariates, strata))
        rows -= axes @ (axes.T @ rows)
    return rows


def _compute_components(rows: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return unit-norm principal components, and their variances relative to the mean variance."""
    is_wide = rows.shape[1] > len(rows)
    spectrum, vectors = np.linalg.eigh(rows @ rows.T if is_wide else rows.T @ rows)
    kept = spectrum > 1e-10 * max(spectrum[-1], 1)
    spectrum, vectors = spectrum[kept], vectors[:, kept]
    components = vectors if is_wide else rows @ (vectors / np.sqrt(spectrum))
    return components, spectrum * len(spectrum) / (spectrum.sum() or 1)
