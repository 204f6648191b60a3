"""The compact results that are stored for each block of candidates in one split."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from trials.dataset import BoolArray, FloatArray, IntArray
from trials.model_selection.splits import sum_by_subject
from trials.targets import Target

# Inner scores with a smaller std are rounding noise, whose sign follows the left-out class.
MIN_SCORE_STD = 1e-8
N_SUMMARIES, _STATUS = 5, 4
_FAILED_STATUS, _SCREENED_OUT_STATUS = 1, 2
# Sentinel scores of a candidate with too few rows or dimensions, and of a numerical failure.
IMPOSSIBLE, FAILED = np.nan, np.inf


class BlockResult(NamedTuple):
    """One block's part of `SplitResults`, as it is stored."""

    candidates: FloatArray
    digest: NDArray[np.float32]


def compute_temperature(target: Target, subject_indices: IntArray) -> float:
    return target.temperature / np.sqrt(subject_indices.max() + 1)


def summarise_block(
    inner: FloatArray,
    held_out: FloatArray,
    target: Target,
    subject_indices: IntArray,
    n_bridges: int,
    otsu: bool,
    reference: FloatArray | None = None,
) -> BlockResult:
    """Return a block's result from `inner` and `held_out` scores (n_candidates, n_rows, n_scores).

    The table's columns are the inner metric, scale, offset, number of bridges, status, centres
    and scaled held-out scores. `subject_indices` belong to the inner rows. If `reference` scores
    are given, shaped like `inner`, their class-balanced means are the centres, and are subtracted.
    """
    n_candidates = len(inner)
    total = inner.sum(axis=(1, 2)) + held_out.sum(axis=(1, 2))
    if reference is not None:
        total += reference.sum(axis=(1, 2))
    is_valid = np.isfinite(total)
    if not is_valid.all():
        inner, held_out = (np.where(is_valid[:, None, None], x, 0.0) for x in (inner, held_out))
    std = np.sqrt(inner.var(axis=1).mean(axis=1))
    varies = std >= MIN_SCORE_STD * target.score_unit
    scale = np.where(varies, target.compute_scale(np.where(varies, std, 1.0)), 0.0)
    metric, influence = target.score_candidates(inner * varies[:, None, None])
    centers = np.zeros((n_candidates, target.n_scores))
    if reference is not None:
        centers[is_valid] = target.compute_responses()[1] @ reference[is_valid]
        inner, held_out = (
            (inner - centers[:, None]) * varies[:, None, None],
            held_out - centers[:, None],
        )
        held_out[np.abs(held_out) < 1e-13 * target.score_unit] = 0  # a constant's rounding error
        scale = np.where(varies, scale, 1.0)  # the full fit may vary where the smaller ones do not
    scaled = inner * scale[:, None, None]
    table = np.column_stack(
        [
            metric,
            scale,
            target.compute_offsets(scaled, otsu),
            np.full(n_candidates, n_bridges),
            np.isinf(total) * _FAILED_STATUS,
            centers,
            (held_out * scale[:, None, None]).reshape(n_candidates, -1),
        ]
    )
    table[~is_valid, :_STATUS] = table[~is_valid, N_SUMMARIES:] = np.nan
    if subject_indices.max() + 1 < len(subject_indices):
        influence = sum_by_subject(influence, subject_indices)[:, subject_indices]
    loo_metrics = np.where(is_valid[:, None], metric[:, None] - influence, -np.inf)
    digest = _compute_digest(
        scaled, loo_metrics, varies, compute_temperature(target, subject_indices)
    )
    return BlockResult(table, digest)


def make_screened_out_result(n_candidates: int, n_test: int, n_scores: int) -> BlockResult:
    """Return the result of a block in which no candidate was solved."""
    table = np.full((n_candidates, N_SUMMARIES + (1 + n_test) * n_scores), np.nan)
    table[:, _STATUS] = _SCREENED_OUT_STATUS
    return BlockResult(table, np.zeros((0, 2 * (1 + n_scores)), np.float32))


def mark_screened_out(result: BlockResult, mask: BoolArray) -> None:
    result.candidates[mask, _STATUS] = _SCREENED_OUT_STATUS


def _compute_digest(
    scaled: FloatArray, loo_metrics: FloatArray, varies: BoolArray, temperature: float
) -> np.ndarray:
    """Return each inner row's score under the block's best candidate and under its blend.

    Both use `loo_metrics`, the metrics without that row's subject, so no label selects its own
    score. Each score is stored with what merges it across blocks: the best metric, or the log of
    the total weight. The candidates' own inner scores then need not be stored.
    """
    rows, n_scores = np.arange(scaled.shape[1]), scaled.shape[2]
    digest = np.zeros((len(rows), 2, 1 + n_scores), np.float32)
    best = loo_metrics.argmax(axis=0)
    digest[:, 0, 0], digest[:, 0, 1:] = loo_metrics[best, rows], scaled[best, rows]
    logits = loo_metrics[varies] / temperature
    digest[:, 1, 0], digest[:, 1, 1:] = compute_softmax_mean(logits, scaled[varies])
    return digest.reshape(len(rows), -1)


def compute_softmax_mean(logits: np.ndarray, scores: np.ndarray) -> tuple[FloatArray, FloatArray]:
    """Return log Σ exp(logits) and the softmax-weighted mean of `scores`, over the first axis."""
    max_logits = logits.max(axis=0, initial=-np.inf)
    if np.isinf(max_logits).any():
        return max_logits, np.zeros(scores.shape[1:])
    weights = np.exp(logits - max_logits, dtype=np.float64)
    total = weights.sum(axis=0)
    return max_logits + np.log(total), np.einsum("cr,crs->rs", weights / total, scores)


@dataclass(frozen=True)
class SplitResults:
    """The results of all blocks of one split."""

    candidates: FloatArray  # (n_candidates, N_SUMMARIES + (1 + n_test) * n_scores)
    digests: Sequence[NDArray[np.float32]]  # for each block, (n_train, 2 * (1 + n_scores))

    @classmethod
    def from_blocks(cls, blocks: Sequence[Sequence[np.ndarray]]) -> SplitResults:
        candidates, digests = zip(*blocks, strict=True)
        return cls(np.concatenate(candidates), digests)

    @property
    def inner_metric(self) -> FloatArray:
        """NaN where a candidate was impossible, failed or was screened out."""
        return self.candidates[:, 0]

    @property
    def scale(self) -> FloatArray:
        """The factor applied to raw scores; 0 for an empty model."""
        return self.candidates[:, 1]

    @property
    def offset(self) -> FloatArray:
        return self.candidates[:, 2]

    @property
    def n_bridges(self) -> FloatArray:
        return self.candidates[:, 3]

    @property
    def failed(self) -> BoolArray:
        return self.candidates[:, _STATUS] == _FAILED_STATUS

    @property
    def screened_out(self) -> BoolArray:
        return self.candidates[:, _STATUS] == _SCREENED_OUT_STATUS

    @property
    def scores(self) -> FloatArray:
        """The scaled held-out scores, shape (n_candidates, n_test, n_scores)."""
        return self._score_columns[:, 1:]

    @property
    def centers(self) -> FloatArray:
        """Subtracted from raw scores before scaling, shape (n_candidates, n_scores)."""
        return self._score_columns[:, 0]

    @property
    def _score_columns(self) -> FloatArray:
        n_scores = self.digests[0].shape[1] // 2 - 1
        return self.candidates[:, N_SUMMARIES:].reshape(len(self.candidates), -1, n_scores)

    def get_best_inner_scores(self, blocks: IntArray) -> FloatArray:
        """Return the inner scores (n_train, n_scores) of the best candidate in `blocks`."""
        metrics, scores = self._stack_digests(blocks, 0)
        return scores[metrics.argmax(axis=0), np.arange(scores.shape[1])].astype(np.float64)

    def blend_inner_scores(self, blocks: IntArray) -> FloatArray:
        """Return the inner scores (n_train, n_scores) of the blend of `blocks`."""
        return compute_softmax_mean(*self._stack_digests(blocks, 1))[1]

    def _stack_digests(self, blocks: IntArray, part: int) -> tuple[np.ndarray, np.ndarray]:
        digests = np.array([self.digests[index] for index in blocks if len(self.digests[index])])
        selected = digests.reshape(*digests.shape[:2], 2, -1)[:, :, part]
        return selected[:, :, 0], selected[:, :, 1:]
