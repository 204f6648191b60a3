"""Extremely randomised trees (Geurts, Ernst and Wehenkel 2006), scored out of bag."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

import numpy as np
from pydantic import Field

from embeddings.compilation import compile_kernel
from trials.dataset import BoolArray, FloatArray, IntArray
from trials.hyperparameters import Hyperparameters, ParameterGrid
from trials.learners.base import CrossValidationResult, Learner, TrainingData
from trials.learners.linalg import entry, kernel

# A node evaluates a window of adjacent columns with SIMD instructions. The column order is
# reshuffled after this many trees.
_TREES_PER_SHUFFLE = 20
_N_DRAWS, _ROWS_PER_BATCH = 4096, 32
# The rows of a window's `sums`. From _LEFT on, there is one per row of `residuals`.
_LOW, _HIGH, _THRESHOLD, _LEFT = range(4)
_N_BAG_FOLDS = 5  # each tree holds out a fifth of the subjects
MAX_LEAVES = 500  # approximate; more rows make larger leaves, not larger trees


@dataclass(frozen=True)
class Forest:
    """Trees in flat arrays. A row goes to `left_child`, plus 1 if `feature` exceeds `threshold`."""

    roots: IntArray  # (n_trees,)
    feature: IntArray  # (n_nodes,)
    threshold: FloatArray
    left_child: IntArray  # 0 in a leaf
    value: FloatArray  # (n_nodes, n_scores): the node's mean response

    @classmethod
    def grow(
        cls,
        rows: FloatArray,
        responses: FloatArray,
        weights: FloatArray,
        bags: BoolArray,
        min_rows: int,
        seed: int,
    ) -> Forest:
        """Grow one tree on each bag of the mask `bags`, shape (n_trees, n_rows)."""
        rng, n_columns = np.random.default_rng(seed), rows.shape[1]
        n_tried = int(np.ceil(2 * np.sqrt(n_columns)))
        width = 8 * -(-n_tried // 8)
        residuals = np.empty((responses.shape[1] + 1, len(rows)))
        sums, groups, n_nodes = np.empty((_LEFT + len(residuals), width)), [], 0
        for first in range(0, len(bags), _TREES_PER_SHUFFLE):
            trees, members = np.nonzero(bags[first : first + _TREES_PER_SHUFFLE])
            edges = trees.searchsorted(np.arange(min(_TREES_PER_SHUFFLE, len(bags) - first) + 1))
            order = np.resize(rng.permutation(n_columns), n_columns + width)
            max_nodes = 2 * len(members) + len(edges)
            links, threshold = np.zeros((4, max_nodes), np.int64), np.zeros(max_nodes)
            roots = np.empty(len(edges) - 1, np.int64)
            value = np.zeros((max_nodes, len(residuals) - 1))
            draws = rng.uniform(1e-6, 1 - 1e-6, _N_DRAWS + width)
            inputs = rows.take(order, axis=1), responses, weights, members.copy(), edges, draws
            size = _grow_trees(
                *inputs, n_tried, min_rows, residuals, sums, roots, links, threshold, value
            )
            feature, left_child = order[links[0, :size]], links[1, :size]
            left_child = np.where(left_child, left_child + n_nodes, 0)
            groups.append(
                (roots + n_nodes, feature, threshold[:size].copy(), left_child, value[:size].copy())
            )
            n_nodes += size
        return cls(*map(np.concatenate, zip(*groups, strict=True)))

    def subtract_root_values(self) -> Forest:
        """Return the trees minus their root values, which would leak the out-of-bag targets."""
        sizes = np.diff(self.roots, append=len(self.value))
        return replace(self, value=self.value - self.value[self.roots].repeat(sizes, axis=0))

    def score(self, coordinates: FloatArray) -> FloatArray:
        all_trees = np.ones((len(self.roots), len(coordinates)), bool)
        return self.score_with_trees(coordinates, all_trees)

    def score_with_trees(self, coordinates: FloatArray, tree_mask: BoolArray) -> FloatArray:
        """Return each row's mean over the trees selected by `tree_mask` (n_trees, n_rows)."""
        if self._n_columns > coordinates.shape[1]:
            raise IndexError(f"Expected {self._n_columns} columns, got {coordinates.shape[1]}.")
        nodes = self.roots, self.feature, self.threshold, self.left_child, self.value
        total = np.zeros((len(coordinates), self.value.shape[1]))
        _sum_leaf_values(np.array(coordinates, order="C"), tree_mask, *nodes, total)
        return total / tree_mask.sum(axis=0).clip(1)[:, None]

    @cached_property
    def _n_columns(self) -> int:
        """The columns required. Validates the nodes, since the kernel checks no bounds."""
        left = self.left_child
        sizes = {len(array) for array in (self.feature, self.threshold, left, self.value)}
        links = np.concatenate([self.roots, left, left + (left > 0)])
        if len(sizes) > 1 or min(links.min(), self.feature.min()) < 0 or links.max() >= min(sizes):
            raise IndexError("The forest's node arrays differ in length or index out of bounds.")
        return int(self.feature.max()) + 1


@entry
def _grow_trees(
    table: FloatArray,
    responses: FloatArray,
    weights: FloatArray,
    members: IntArray,
    edges: IntArray,
    draws: FloatArray,
    n_tried: int,
    min_rows: int,
    residuals: FloatArray,
    sums: FloatArray,
    roots: IntArray,
    links: IntArray,
    threshold: FloatArray,
    value: FloatArray,
) -> int:
    """Split each node by the best of `n_tried` random thresholds, until it is pure or small.

    Tree t grows on `members[edges[t] : edges[t + 1]]`. Return the number of nodes.
    """
    np.random.seed(int(draws[0] * 2**32))  # noqa: NPY002  (numba's own generator, not NumPy's)
    feature, left_child, start, stop = links[0], links[1], links[2], links[3]
    node = n_nodes = 0
    for tree in range(len(roots)):
        roots[tree], start[node], stop[node] = node, edges[tree], edges[tree + 1]
        n_nodes += 1
        while node < n_nodes:
            rows = members[start[node] : stop[node]]
            if (
                _summarize_node(responses, weights, rows, value[node], residuals)
                and len(rows) >= min_rows
            ):
                column, threshold[node] = _find_best_split(
                    table, rows, residuals, draws, n_tried, sums
                )
                middle = start[node] + _partition_rows(table, max(column, 0), rows, threshold[node])
                # A threshold can round to the largest value, and then splits nothing.
                if column >= 0 and middle < stop[node]:
                    start[n_nodes], stop[n_nodes] = start[node], middle
                    start[n_nodes + 1], stop[n_nodes + 1] = middle, stop[node]
                    feature[node], left_child[node] = column, n_nodes
                    n_nodes += 2
            node += 1
    return n_nodes


@kernel
def _summarize_node(
    responses: FloatArray,
    weights: FloatArray,
    rows: IntArray,
    mean: FloatArray,
    residuals: FloatArray,
) -> bool:
    """Set mean[k] = Σ y / n and residuals[k] = w (y − Σ w y / Σ w) for each response y.

    The last row of `residuals` is w / Σ w. Return whether the responses differ.
    """
    total, is_impure = 0.0, False
    for i in range(len(rows)):
        total += weights[rows[i]]
    for k in range(len(mean)):
        unweighted = weighted = 0.0
        for i in range(len(rows)):
            response = responses[rows[i], k]
            unweighted += response
            weighted += weights[rows[i]] * response
            is_impure |= response != responses[rows[0], k]
        mean[k] = unweighted / max(len(rows), 1)
        for i in range(len(rows)):
            residuals[k, i] = weights[rows[i]] * (responses[rows[i], k] - weighted / total)
    for i in range(len(rows)):
        residuals[len(mean), i] = weights[rows[i]] / total
    return is_impure


@kernel
def _find_best_split(
    table: FloatArray,
    rows: IntArray,
    residuals: FloatArray,
    draws: FloatArray,
    n_tried: int,
    sums: FloatArray,
) -> tuple[int, float]:
    """Return the column and threshold that maximise Σₖ (Σ_left residualsₖ)² / (p (1 − p)).

    With p the left side's fraction of the weight, that is the decrease in squared error. The first
    columns of `table` are repeated at its end. Constant columns do not count toward `n_tried`.
    """
    width = sums.shape[1]
    n_columns, best_gain, best_column, best_threshold = table.shape[1] - width, -1.0, -1, 0.0
    origin = int(np.random.random() * n_columns)  # noqa: NPY002
    for n_seen in range(0, n_columns, width):
        first, drawn = (origin + n_seen) % n_columns, int(np.random.random() * _N_DRAWS)  # noqa: NPY002
        _evaluate_window(table, rows, first, residuals, draws[drawn:], sums)
        for lane in range(min(width, n_columns - n_seen)):
            if sums[_HIGH, lane] - sums[_LOW, lane] < 1e-9:
                continue
            if sums[_LEFT, lane] > best_gain:
                best_gain = sums[_LEFT, lane]
                best_column = first + lane
                best_threshold = sums[_THRESHOLD, lane]
            n_tried -= 1
            if n_tried == 0:
                return best_column, best_threshold
    return best_column, best_threshold


@kernel
def _evaluate_window(
    table: FloatArray,
    rows: IntArray,
    first: int,
    residuals: FloatArray,
    draws: FloatArray,
    sums: FloatArray,
) -> None:
    """Set threshold = low + draw · (high − low) for each column, and sums[_LEFT] to its gain.

    The loops are unrolled over four rows.
    """
    last = len(rows) - 1
    width = sums.shape[1]
    low = sums[_LOW]
    high = sums[_HIGH]
    thresholds = sums[_THRESHOLD]
    for lane in range(width):
        low[lane], high[lane] = 1e300, -1e300
    for i in range(0, last + 1, 4):
        a, b = table[rows[i], first:], table[rows[min(i + 1, last)], first:]
        c, d = table[rows[min(i + 2, last)], first:], table[rows[min(i + 3, last)], first:]
        for lane in range(width):
            low[lane] = min(low[lane], min(min(a[lane], b[lane]), min(c[lane], d[lane])))
            high[lane] = max(high[lane], max(max(a[lane], b[lane]), max(c[lane], d[lane])))
    for lane in range(width):
        thresholds[lane] = low[lane] + draws[lane] * (high[lane] - low[lane])
    gains = sums[_LEFT]
    for k in range(len(residuals)):
        left = sums[_LEFT + k]
        for lane in range(width):
            left[lane] = 0.0
        for i in range(0, last + 1, 4):
            f, g, h = min(i + 1, last), min(i + 2, last), min(i + 3, last)
            a, b = table[rows[i], first:], table[rows[f], first:]
            c, d = table[rows[g], first:], table[rows[h], first:]
            p, q = residuals[k, i], residuals[k, f] * (f > i)
            r, s = residuals[k, g] * (g > f), residuals[k, h] * (h > g)
            for lane in range(width):
                threshold = thresholds[lane]
                partial = (p if a[lane] <= threshold else 0.0) + (
                    q if b[lane] <= threshold else 0.0
                )
                left[lane] += (
                    partial
                    + (r if c[lane] <= threshold else 0.0)
                    + (s if d[lane] <= threshold else 0.0)
                )
        for lane in range(width):
            if k == len(residuals) - 1:
                gains[lane] /= max(left[lane] * (1 - left[lane]), 1e-12)
            else:
                gains[lane] = left[lane] ** 2 + (gains[lane] if k else 0.0)


@kernel
def _partition_rows(table: FloatArray, column: int, rows: IntArray, threshold: float) -> int:
    """Move the rows with table[row, column] ≤ threshold to the front. Return their count."""
    n_left = 0
    for i in range(len(rows)):
        row = rows[i]
        rows[i], rows[n_left] = rows[n_left], row
        n_left += table[row, column] <= threshold
    return n_left


@compile_kernel(error_model="numpy")
def _sum_leaf_values(
    rows: FloatArray,
    tree_mask: BoolArray,
    roots: IntArray,
    feature: IntArray,
    threshold: FloatArray,
    left_child: IntArray,
    value: FloatArray,
    total: FloatArray,
) -> None:
    """Set total[row] += Σ value[leaf of row], over the trees in tree_mask[:, row].

    A batch of rows descends a tree one level at a time, so that their memory loads overlap.
    """
    batch, nodes = np.empty(_ROWS_PER_BATCH, np.uint64), np.empty(_ROWS_PER_BATCH, np.uint64)
    for first in range(0, len(rows), _ROWS_PER_BATCH):
        for tree in range(len(roots)):
            batch_size, moved = 0, True
            for row in range(first, min(first + _ROWS_PER_BATCH, len(rows))):
                batch[batch_size], nodes[batch_size] = row, roots[tree]
                batch_size += tree_mask[tree, row]
            while moved:
                moved = False
                for i in range(batch_size):
                    node = nodes[i]
                    is_right = rows[batch[i], np.uint64(feature[node])] > threshold[node]
                    left = np.uint64(left_child[node])
                    nodes[i] = left + np.uint64(is_right) if left > node else node
                    moved |= left > node
            for k in range(value.shape[1]):
                for i in range(batch_size):
                    total[batch[i], k] += value[nodes[i], k]


class ExtraTreesHyperparameters(Hyperparameters):
    trees: int = Field(
        400, ge=_N_BAG_FOLDS, le=10_000, description="Number of trees. More lower the variance."
    )

    def get_complexity(self) -> tuple[float, ...]:
        return (self.trees,)


class ExtraTrees(Learner[ExtraTreesHyperparameters]):
    name = "extra_trees"
    title = "extra trees"
    hyperparameters_type = ExtraTreesHyperparameters
    scorer_type = Forest
    default_grid: ClassVar[ParameterGrid] = {"trees": [400]}
    searched_by_default = False
    min_split_rows: ClassVar[int]

    def fit(
        self, data: TrainingData, settings: Sequence[ExtraTreesHyperparameters]
    ) -> list[Forest]:
        return [self._fit_forest(data, _draw_bags(data, setting)) for setting in settings]

    def cross_validate(
        self, data: TrainingData, folds: IntArray, settings: Sequence[ExtraTreesHyperparameters]
    ) -> CrossValidationResult:
        """Score each row by the trees that held out its subject, whatever its fold."""
        forests, scores = [], []
        for setting in settings:
            bags = _draw_bags(data, setting)
            forests.append(self._fit_forest(data, bags))
            scores.append(forests[-1].score_with_trees(data.coordinates, ~bags & (folds >= 0)))
        return CrossValidationResult(forests, np.array(scores))

    def estimate_runtime(
        self, n_rows: int, n_dimensions: int, n_classes: int, n_folds: int
    ) -> float:
        cache_penalty = min(1 + n_rows / 12_000, 4)
        return 0.004 + 8e-7 * n_rows * np.log2(n_rows) * np.sqrt(n_dimensions) * cache_penalty

    def _is_weighted(self, data: TrainingData) -> bool:
        return True

    def _fit_forest(self, data: TrainingData, bags: BoolArray) -> Forest:
        responses, weights = data.target.compute_responses()
        if not data.target.is_learnable:
            responses = np.zeros_like(responses)
        min_rows = max(self.min_split_rows, len(weights) // MAX_LEAVES)
        is_weighted = self._is_weighted(data)
        weights = weights if is_weighted else np.ones(len(weights))
        forest = Forest.grow(data.coordinates, responses, weights, bags, min_rows, data.seed)
        # Leaf means follow the class priors. Subtracting the root value balances the classes.
        return forest.subtract_root_values() if is_weighted else forest


class ClassificationTrees(ExtraTrees):
    min_split_rows = 2

    def _is_weighted(self, data: TrainingData) -> bool:
        return data.balanced


class RegressionTrees(ExtraTrees):
    min_split_rows = 5


def _draw_bags(data: TrainingData, setting: ExtraTreesHyperparameters) -> BoolArray:
    """Return a mask (n_trees, n_rows), stratified so that every bag has the same class ratios."""
    folds = data.assign_folds(_N_BAG_FOLDS, n_repeats=-(-setting.trees // _N_BAG_FOLDS))
    bags = folds[:, None] != np.arange(_N_BAG_FOLDS)[:, None]
    return bags.reshape(-1, folds.shape[1])[: setting.trees]
