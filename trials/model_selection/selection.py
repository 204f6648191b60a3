"""Select and blend candidates, using only their inner cross-validation scores."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import scipy

from trials.dataset import FloatArray, IntArray
from trials.inference.output_link import OutputLink
from trials.model_selection.results import MIN_SCORE_STD, SplitResults, compute_temperature
from trials.model_selection.splits import Split, index_subjects, sum_by_subject
from trials.problem import SearchProblem
from trials.targets import Target

ENSEMBLE, SEARCH = "ensemble", "search"
# The stacking ridge, in subjects. It spreads weight over models that the data cannot distinguish.
PRIOR_SUBJECTS = 5
# A model this many standard errors below the best gets 1 / e of its softmax weight (its credit).
CREDIT_TEMPERATURE = 0.75
# Blends are pruned, since every embedding in one must be saved and applied.
MAX_BLEND_EMBEDDINGS, MIN_RELATIVE_WEIGHT = 4, 1e-3
# The simplest families, favoured when the inner scores cannot distinguish families.
LINEAR_FAMILIES = ("none", "normal_scores")


@dataclass(frozen=True)
class Method:
    """A way to select the best of some candidates, or to blend them. Each is a row of results."""

    family: str | None = None  # None is every family that is searched
    classifier: str | None = None  # None is every learner; named after its CSV column
    blended: bool = False

    @property
    def name(self) -> str:
        if self.family is None:
            return ENSEMBLE if self.blended else SEARCH
        if self.classifier is not None:
            return f"{self.family}+{self.classifier}"
        return f"{self.family}_{ENSEMBLE}" if self.blended else self.family


@dataclass(frozen=True)
class CandidatePool:
    """The candidates that a method selects from."""

    candidates: IntArray  # simplest first
    blocks: IntArray
    families: dict[str, CandidatePool] = field(default_factory=dict)  # the components of `ensemble`


def list_methods(problem: SearchProblem) -> dict[Method, CandidatePool]:
    """Return `ensemble`, `search`, each family's blend and best, then each family-learner pair."""
    candidates = problem.candidates
    order = sorted(range(len(candidates)), key=lambda index: candidates[index].get_complexity())

    def build_pool(indices: list[int], **families: CandidatePool) -> CandidatePool:
        return CandidatePool(np.array(indices), np.unique(problem.block_indices[indices]), families)

    by_family: dict[str, list[int]] = {}
    pairs: dict[Method, list[int]] = {}
    for index in order:
        candidate = candidates[index]
        by_family.setdefault(candidate.family, []).append(index)
        if not candidate.embedding.family.fixed_learners:
            pairs.setdefault(Method(candidate.family, candidate.learner.name), []).append(index)
    families = {name: build_pool(members) for name, members in by_family.items()}
    searched = [index for index in order if candidates[index].embedding.searched]
    components = {candidates[i].family: families[candidates[i].family] for i in searched}
    return {
        Method(blended=True): build_pool(searched, **components),
        Method(): build_pool(searched),
        **{Method(name, blended=True): pool for name, pool in families.items()},
        **{Method(name): pool for name, pool in families.items()},
        **{method: build_pool(members) for method, members in pairs.items()},
    }


class EnsembleComponent(NamedTuple):
    """The weight of one blend within an ensemble of blends."""

    share: float  # fraction of the scores' standard deviation; the shares sum to 1
    factor: float  # multiplies its scores


@dataclass(frozen=True)
class SelectionResult:
    """The candidates that a method selected in one split, with their combined scores."""

    members: IntArray  # candidate indices by descending share; empty if none was valid
    weights: FloatArray  # multiply the members' raw scores
    shares: FloatArray  # the members' fractions of the blend
    scores: FloatArray  # (n_test, n_scores)
    offset: float
    inner_scores: FloatArray  # (n_train, n_scores), each row as if selected without its subject
    components: Mapping[str, EnsembleComponent] = field(default_factory=dict)
    # Added to the members' weighted raw scores to give `scores`. Only custom learners need any.
    intercepts: tuple[float, ...] = ()
    link: OutputLink | None = None  # set if `scores` are a custom classifier's own outputs
    centered: SelectionResult | None = None  # with `link`: the equivalent that can join a blend

    @property
    def balancing_shift(self) -> FloatArray | float:
        """What is added to scores to give the margins that are calibrated."""
        return self.offset if self.link is None else -self.link.center


class EnsembleBuilder:
    """Builds selection results from the training rows of one split."""

    def __init__(self, problem: SearchProblem, split: Split, target: Target) -> None:
        self.target, self._otsu = target.take(split.train), problem.protocol.otsu
        self.subject_indices = index_subjects(problem.dataset.subjects[split.train])

    def blend(
        self, selections: Mapping[str, SelectionResult], favoured: Container[str] = ()
    ) -> SelectionResult:
        """Return the ensemble of `selections`. A `favoured` name has twice the prior weight."""
        selections = {name: result.centered or result for name, result in selections.items()}
        names = [name for name, result in selections.items() if result.inner_scores.any()]
        if len(names) < 2:
            name = names[0] if names else max(selections, key=lambda k: len(selections[k].members))
            return replace(selections[name], components={name: EnsembleComponent(1.0, 1.0)})
        results = [selections[name] for name in names]
        inner = np.array([result.inner_scores for result in results])
        priors = np.array([1.0 + (name in favoured) for name in names])
        factors, loo = compute_ensemble_weights(inner, self.target, self.subject_indices, priors)
        shares = factors * inner.std(axis=1).mean(axis=1)
        shares /= shares.sum() or 1
        scale = self.compute_scale(np.tensordot(factors, inner, 1))
        factors = factors * scale
        blended = self.build_result(
            np.concatenate([result.members for result in results]),
            np.concatenate([result.weights * factors[i] for i, result in enumerate(results)]),
            np.concatenate([result.shares * shares[i] for i, result in enumerate(results)]),
            np.tensordot(factors, [result.scores for result in results], 1),
            loo * scale,
        )
        components = map(EnsembleComponent, shares, factors, strict=True)
        return replace(blended, components=dict(zip(names, components, strict=True)))

    def build_result(
        self,
        members: IntArray,
        weights: FloatArray,
        shares: FloatArray,
        scores: FloatArray,
        inner: FloatArray,
    ) -> SelectionResult:
        # A model whose weights are all 0 keeps one member, to be refitted like any other.
        order = np.argsort(-shares, kind="stable")[: max(1, np.count_nonzero(shares))]
        offset = float(self.target.compute_offsets(inner[None], self._otsu)[0])
        return SelectionResult(members[order], weights[order], shares[order], scores, offset, inner)

    def compute_scale(self, inner: FloatArray) -> float:
        std = np.sqrt(inner.var(axis=0).mean())
        varies = std >= MIN_SCORE_STD * self.target.score_unit
        return float(self.target.compute_scale(std)) if varies else 0.0


def compute_ensemble_weights(
    inner: FloatArray, target: Target, subject_indices: IntArray, priors: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Return factors (n_models,) for `inner` (n_models, n_rows, n_scores), and blended scores.

    The factors average two estimates. A softmax of the metrics is stable when models are close;
    stacking detects a model that is better or complementary. Each row's blended score uses the
    factors without its subject, to first order.
    """
    metrics, influence = target.score_candidates(inner)
    influence = sum_by_subject(influence, subject_indices)
    error = max(np.linalg.norm(influence[metrics.argmax()]), 0.1 / influence.shape[1])
    logits = np.log(priors)[:, None] + metrics[:, None] / (CREDIT_TEMPERATURE * error)
    credit = scipy.special.softmax(logits[:, 0])
    loo_credit = scipy.special.softmax(logits - influence / (CREDIT_TEMPERATURE * error), axis=0)
    relative_credit = credit / credit.max()
    factors, loo_factors = solve_stacking_weights(inner, target, subject_indices, relative_credit)
    total = factors.sum() or target.weight_without_evidence
    row_factors = (loo_factors + total * loo_credit)[:, subject_indices] / 2
    return (factors + total * credit) / 2, np.einsum("mr,mrs->rs", row_factors, inner)


def solve_stacking_weights(
    inner: FloatArray, target: Target, subject_indices: IntArray, credit: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Solve non-negative least squares, with a stronger ridge on models of lower `credit`.

    Return the factors (n_models,) and, to first order, those without each subject, one per column.
    """
    responses, weights = target.compute_responses()
    centred = inner - np.einsum("r,mrs->ms", weights, inner)[:, None]
    gram = np.einsum("r,mrs,nrs->mn", weights, centred, centred)
    ridge = PRIOR_SUBJECTS / (subject_indices.max() + 1) * gram.diagonal() / credit.clip(1e-6)
    gram += np.diag(np.where(ridge > 0, ridge, 1.0))
    cholesky = np.linalg.cholesky(gram)
    moments = np.einsum("r,mrs,rs->m", weights, centred, responses)
    factors = scipy.optimize.nnls(cholesky.T, np.linalg.solve(cholesky, moments))[0]
    loo_factors = np.tile(factors[:, None], subject_indices.max() + 1)
    if (used := factors > 0).any():
        residuals = responses - np.tensordot(factors, centred, 1)
        gradients = np.einsum("r,mrs,rs->mr", weights, centred[used], residuals)
        by_subject = sum_by_subject(gradients, subject_indices)
        loo_factors[used] -= np.linalg.solve(gram[np.ix_(used, used)], by_subject)
    return factors, loo_factors


class ModelSelector:
    """Applies selection methods to the results of one split."""

    def __init__(
        self, problem: SearchProblem, split: Split, results: SplitResults, target: Target
    ) -> None:
        self._problem, self._results = problem, results
        self._builder = EnsembleBuilder(problem, split, target)
        self._blends: dict[bytes, SelectionResult] = {}

    def select(self, method: Method, pool: CandidatePool) -> SelectionResult:
        selection = self._select_centered(method, pool)
        learners = {self._problem.blocks[index].learner_grid.learner for index in pool.blocks}
        if not (len(selection.members) and any(learner.is_custom for learner in learners)):
            return selection
        if len(learners) == 1 and not selection.weights.any():
            selection = self._select_best(pool)
        center = selection.weights @ self._results.centers[selection.members]
        selection = replace(selection, intercepts=tuple((-center).tolist()))
        if self._builder.target.scores_have_units:
            return replace(selection, offset=selection.offset + float(center[0]))
        if len(learners) > 1:
            return selection
        return self._restore_outputs(selection, center, learners.pop().gives_probabilities)

    def _restore_outputs(
        self, selection: SelectionResult, center: FloatArray, is_probability: bool
    ) -> SelectionResult:
        """Undo the centring and scaling, which only make different learners comparable."""
        total, otsu = selection.weights.sum(), self._problem.protocol.otsu
        inner = (selection.inner_scores + center) / total
        return replace(
            selection,
            weights=selection.weights / total,
            scores=((selection.scores + center) / total).round(12) + 0.0,  # restores exact ties
            offset=float(self._builder.target.compute_offsets(inner[None], otsu)[0]),
            inner_scores=inner,
            intercepts=(),
            link=OutputLink(is_probability, center / total),
            centered=selection,
        )

    def _select_centered(self, method: Method, pool: CandidatePool) -> SelectionResult:
        if not method.blended:
            return self._select_best(pool)
        if not pool.families:
            return self._get_blend(pool)
        families = {name: self._get_blend(subpool) for name, subpool in pool.families.items()}
        return self._builder.blend(families, favoured=LINEAR_FAMILIES)

    def _select_best(self, pool: CandidatePool) -> SelectionResult:
        """Return the candidate with the best inner metric. A tie goes to the simpler one."""
        results, valid = self._results, self._get_valid_candidates(pool)
        if len(valid) == 0:
            zeros = np.zeros(results.scores.shape[1:])
            inner = np.zeros((len(self._builder.subject_indices), results.scores.shape[2]))
            return self._builder.build_result(valid, np.zeros(0), np.zeros(0), zeros, inner)
        inner = results.get_best_inner_scores(pool.blocks)
        # Rounding preserves ties, whatever the summation order of a macro average.
        best = valid[results.inner_metric[valid].round(12).argmax()]
        scores, offset = results.scores[best], float(results.offset[best])
        members = np.array([best])
        return SelectionResult(members, results.scale[members], np.ones(1), scores, offset, inner)

    def _get_blend(self, pool: CandidatePool) -> SelectionResult:
        """Return one family's candidates, weighted by exp(inner metric / temperature)."""
        key = pool.blocks.tobytes()
        if key not in self._blends:
            self._blends[key] = self._compute_blend(pool)
        return self._blends[key]

    def _compute_blend(self, pool: CandidatePool) -> SelectionResult:
        results, members = self._results, self._get_valid_candidates(pool)
        members = members[results.scale[members] > 0]  # exclude empty models
        if len(members) == 0:
            return self._select_best(pool)
        metrics = results.inner_metric[members].round(12)
        temperature = compute_temperature(self._builder.target, self._builder.subject_indices)
        shares = np.exp((metrics - metrics.max()) / temperature)
        embeddings = self._problem.embedding_indices[members]
        ranking = np.argsort(-np.bincount(embeddings, shares), kind="stable")
        shares[~np.isin(embeddings, ranking[:MAX_BLEND_EMBEDDINGS])] = 0
        shares[shares < MIN_RELATIVE_WEIGHT * shares.max()] = 0
        shares /= shares.sum()
        inner = results.blend_inner_scores(pool.blocks)
        scale = self._builder.compute_scale(inner)
        scores = np.tensordot(shares * scale, results.scores[members], 1)
        weights = shares * scale * results.scale[members]
        return self._builder.build_result(members, weights, shares, scores, inner * scale)

    def _get_valid_candidates(self, pool: CandidatePool) -> IntArray:
        return pool.candidates[~np.isnan(self._results.inner_metric[pool.candidates])]


@dataclass(frozen=True)
class HeldOutScores:
    """One method's selections in several splits, with their test rows concatenated."""

    splits: Sequence[Split]
    selections: Sequence[SelectionResult]

    @cached_property
    def rows(self) -> IntArray:
        return np.concatenate([split.test for split in self.splits])

    @cached_property
    def scores(self) -> FloatArray:
        return np.concatenate([selection.scores for selection in self.selections])

    @cached_property
    def offsets(self) -> FloatArray:
        return self.repeat_per_row([selection.offset for selection in self.selections])

    @property
    def balanced_margins(self) -> FloatArray:
        """The margins to calibrate, shape (n_rows, n_scores), in the order of `rows`."""
        return np.concatenate([item.scores + item.balancing_shift for item in self.selections])

    @property
    def is_complete(self) -> bool:
        """Whether every split had a valid candidate."""
        return all(len(selection.members) for selection in self.selections)

    @property
    def empty_fraction(self) -> float:
        """The fraction of splits in which the selected model scored every held-out row 0."""
        return float(np.mean([not selection.scores.any() for selection in self.selections]))

    def repeat_per_row(self, split_values: Sequence[float]) -> np.ndarray:
        return np.repeat(split_values, [len(split.test) for split in self.splits])

    def sort_by_row(self) -> tuple[FloatArray, FloatArray]:
        """Return the scores and offsets in row order, for splits that test every row once."""
        order = np.argsort(self.rows)
        return self.scores[order], self.offsets[order]

    def compute_pooled_metrics(self, target: Target) -> dict[str, float]:
        return target.take(self.rows).compute_metrics(self.scores, self.offsets)

    def compute_split_metrics(self, target: Target) -> list[dict[str, float]]:
        return [
            target.take(split.test).compute_metrics(selection.scores, selection.offset)
            for split, selection in zip(self.splits, self.selections, strict=True)
        ]
