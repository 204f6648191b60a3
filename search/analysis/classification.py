"""The analysis of a classification target: AUC intervals, probabilities and decision metrics."""

from collections.abc import Sequence
from functools import cache, cached_property
from typing import TYPE_CHECKING, ClassVar

import numpy as np
import pandas as pd

from search.analysis.base import (
    LEADING_COLUMNS,
    TRAILING_COLUMNS,
    VERDICT_COLUMNS,
    Groups,
    Row,
    TargetAnalysis,
)
from search.analysis.variables import compare_samples, predict_from_variable
from search.cohort.model import Cohort, Task
from search.planning.plan import StudyPlan
from search.storage.files import get_probability_columns, get_score_columns
from trials.dataset import FloatArray, IntArray
from trials.inference.estimates import MetricEstimate, compute_half_width, widen_upper_bound
from trials.inference.intervals import (
    Z_95,
    SubjectBootstrap,
    compute_bootstrap_p_value,
    compute_delong_p_value,
    compute_newcombe_interval,
    compute_percentile_interval,
    compute_wilson_interval,
)
from trials.inference.metrics import (
    compute_auc,
    compute_calibration_metrics,
    compute_confusion_matrix,
    compute_prevalence,
    compute_probabilities,
    compute_reliability_curve,
    fit_calibration_slopes,
    get_scored_classes,
)
from trials.model_selection.selection import ENSEMBLE, HeldOutScores, SelectionResult
from trials.model_selection.splits import Split
from trials.targets import ClassificationTarget

if TYPE_CHECKING:
    from search.analysis.search_results import SearchResults

RISK_THRESHOLDS = np.arange(1, 100) / 100


class ClassificationAnalysis(TargetAnalysis):
    """The statistics of a search over two or more classes."""

    result_columns: ClassVar = [
        *LEADING_COLUMNS, "auc", "auc_low", "auc_high", "accuracy", "balanced_accuracy",
        "sensitivity", "specificity", "auc_sd", "accuracy_sd", *VERDICT_COLUMNS,
        "plain_bootstrap_low", "plain_bootstrap_high", "optimistic", "auc_optimism",
        "accuracy_optimism", *TRAILING_COLUMNS,
    ]  # fmt: skip
    interval_metrics: ClassVar = ["auc"]
    secondary_metric = "accuracy"
    table_names = ("calibration", "predictive_values", "net_benefit", "misclassified", "classes")

    def __init__(self, results: SearchResults) -> None:
        super().__init__(results)
        self.get_bootstrap_aucs = cache(self._resample_auc)

    @property
    def min_group_size(self) -> int:
        return int(self._subject_counts[0].min())

    def is_degenerate(self, held_out: HeldOutScores) -> bool:
        """Return whether most models are empty, so that nearly all pairs of scores tie."""
        return held_out.empty_fraction > 0.5

    def compute_bounds(
        self,
        held_out: HeldOutScores,
        metric: str,
        estimate: MetricEstimate,
        label: int | None = None,
    ) -> tuple[float, float]:
        """Return the AUC's 95% interval or, given `label`, that of one class against the rest."""
        if np.isnan(estimate.value):
            return np.nan, np.nan
        if self.is_degenerate(held_out):
            return 0.0, 1.0
        low, high = self.widen_interval(metric, estimate.value, *estimate.compute_interval(), label)
        return low, min(widen_upper_bound(estimate.value, high, self.min_group_size), 1.0)

    def widen_interval(
        self, metric: str, value: float, low: float, high: float, label: int | None = None
    ) -> tuple[float, float]:
        n_inside, n_outside = self._subject_counts
        labels = list(get_scored_classes(self.target.n_scores)) if label is None else [label]
        minimum = compute_newcombe_interval(value, n_inside[labels], n_outside[labels])
        return max(min(low, minimum[0]), 0.0), min(max(high, minimum[1]), 1.0)

    def build_prediction_columns(
        self, held_out: HeldOutScores, subjects: np.ndarray
    ) -> dict[str, np.ndarray]:
        classes, names = self.task.classes, np.array(self.task.classes, dtype=object)
        probabilities = compute_held_out_probabilities(
            held_out, self.target.values, self._prevalence
        )
        return {
            "label": names[self.target.values[held_out.rows]],
            "predicted": names[self.target.predict(held_out.scores, held_out.offsets)],
            **dict(zip(get_score_columns(classes), held_out.scores.T, strict=True)),
            "threshold": 0.0 - held_out.offsets,  # unary minus would write -0.0
            "subject": subjects,
            **dict(zip(get_probability_columns(classes), probabilities.T, strict=True)),
        }

    def summarize_repeats(self, held_out: HeldOutScores) -> list[Row]:
        """Return the overall accuracy (with no class), then the accuracy within each class."""
        counts = np.array(
            [
                compute_confusion_matrix(
                    self.target.values[split.test],
                    self.target.predict(selection.scores, selection.offset),
                    len(self.task.classes),
                )
                for split, selection in zip(held_out.splits, held_out.selections, strict=True)
            ]
        )
        correct, tested = counts.diagonal(axis1=1, axis2=2), counts.sum(axis=2)
        rates = pd.DataFrame(np.column_stack([correct.sum(1) / tested.sum(1), correct / tested]))
        return [
            {"class": name, "accuracy": rates[column].mean(), "accuracy_sd": rates[column].std()}
            for column, name in enumerate((None, *self.task.classes))
        ]

    def summarize_subgroup(self, predictions: pd.DataFrame) -> dict[str, float]:
        classes = pd.Index(self.task.classes)
        labels = classes.get_indexer(predictions["label"])
        predicted = classes.get_indexer(predictions["predicted"])
        subjects = pd.factorize(predictions["subject"])[0]
        scores = predictions[get_score_columns(classes)].to_numpy()
        sizes = {
            f"subjects_{name}": len(np.unique(subjects[labels == label]))
            for label, name in enumerate(classes)
        }
        target = ClassificationTarget(labels, len(classes))
        return sizes | target.validate_predictions(subjects, predicted, scores)

    def compute_effects(self, features: FloatArray, y: np.ndarray) -> FloatArray:
        """Return Cohen's d of the last class against the first, shape (n_columns,)."""
        last, first = features[y == y.max()], features[y == 0]
        sum_of_squares = len(last) * last.var(axis=0) + len(first) * first.var(axis=0)
        pooled_std = np.sqrt(sum_of_squares / (len(last) + len(first) - 2))
        return (last.mean(axis=0) - first.mean(axis=0)) / pooled_std

    def compute_pooled_columns(self, method: str) -> Row:
        low, high = compute_percentile_interval(self.get_bootstrap_aucs(method))
        return {"plain_bootstrap_low": low, "plain_bootstrap_high": high}

    def compute_nested_columns(self, method: str, predictions: pd.DataFrame) -> Row:
        calibration = compute_calibration_metrics(
            *self._get_probabilities(predictions), self._prevalence
        )
        return self._compute_rate_bounds(method) | calibration

    def compute_paired_tests(self, method: str, other: SearchResults, baseline: str) -> Row:
        results = self.results
        assert isinstance(other.analysis, ClassificationAnalysis)
        gain = results.get_pooled_metrics(method)["auc"] - other.get_pooled_metrics(baseline)["auc"]
        resampled = self.get_bootstrap_aucs(method) - other.analysis.get_bootstrap_aucs(baseline)
        row = {"p_plain_bootstrap": compute_bootstrap_p_value(gain, resampled), "p_delong": np.nan}
        if self.target.n_scores == 1:
            pair = results.get_held_out(method, "nested"), other.get_held_out(baseline, "nested")
            scores = (held_out.sort_by_row()[0][:, 0] for held_out in pair)
            row["p_delong"] = compute_delong_p_value(self.target.values, *scores)
        return row

    def describe_model(self, split: Split, selection: SelectionResult, is_empty: bool) -> Row:
        return {"prevalence": self._prevalence.tolist()}

    def build_tables(self, plan: StudyPlan, predictions: pd.DataFrame) -> dict[str, pd.DataFrame]:
        nested = predictions[predictions["evaluation"] == "nested"]
        stated = plan.study.report.prevalence
        contents: tuple[list[Row] | dict[str, list], ...] = (
            self._compute_calibration_curve(nested),
            self._compute_predictive_values(stated),
            self._compute_net_benefit(nested, stated),
            self._find_misclassified(predictions, plan.cohort),
            self._compute_class_aucs(),
        )
        return dict(zip(self.table_names, map(self.results.build_table, contents), strict=True))

    @staticmethod
    def group_rows(plan: StudyPlan, rows: IntArray) -> Groups:
        return {
            name: np.intersect1d(task.rows[task.target.values == label], rows)
            for task in plan.tasks
            for label, name in enumerate(task.classes)
        }

    @staticmethod
    def score_variable(task: Task, y: pd.Series, values: pd.Series, kind: str, seed: int) -> Row:
        if values.nunique() < 2 or y.nunique() < len(task.classes):
            return {"auc": np.nan, "p": np.nan}
        aucs = np.empty(len(task.classes))
        for label in range(len(task.classes)):
            is_member = (y == label).astype(int)
            scores = predict_from_variable(is_member, values, kind)
            aucs[label] = compute_auc(is_member.to_numpy(), scores.to_numpy()[:, None])
        _, p_value = compare_samples([sample for _, sample in values.groupby(y)], kind, seed)
        return {"auc": np.maximum(aucs, 1 - aucs).max(), "p": p_value}

    @cached_property
    def _prevalence(self) -> FloatArray:
        return compute_prevalence(self.target.values, self.results.search.subjects)

    @cached_property
    def _subject_counts(self) -> IntArray:
        """Subjects inside and outside each class, shape (2, n_classes), counted by any row."""
        subjects = self.results.problem.dataset.subjects
        is_member = self.target.values == np.arange(len(self.task.classes))[:, None]
        sides = is_member, ~is_member
        return np.array([[len(np.unique(subjects[mask])) for mask in side] for side in sides])

    @cached_property
    def _bootstrap(self) -> SubjectBootstrap:
        dataset, protocol = self.results.problem.dataset, self.results.problem.protocol
        return SubjectBootstrap(dataset.strata, dataset.subjects, protocol.seed)

    def _resample_auc(self, method: str) -> FloatArray:
        scores, _ = self.results.get_held_out(method, self.results.purpose).sort_by_row()
        return self._bootstrap.resample_auc(scores)

    def _get_probabilities(self, predictions: pd.DataFrame) -> tuple[FloatArray, IntArray]:
        """Return the probabilities, shape (n_rows, n_classes), and the true class indices."""
        labels = pd.Index(self.task.classes).get_indexer(predictions["label"])
        return predictions[get_probability_columns(self.task.classes)].to_numpy(), labels

    def _compute_rate_bounds(self, method: str) -> dict[str, float]:
        """Return Wilson intervals of sensitivity and specificity.

        The sample size is divided by the factor by which refitting and sites inflate the AUC's
        variance.
        """
        auc = self.results.get_estimates(method)["auc"]
        inflation = max(
            1.0, compute_half_width(auc) ** 2 / (Z_95**2 * auc.fixed_variance or np.inf)
        )
        predicted = self.target.predict(*self.results.get_held_out(method, "nested").sort_by_row())
        subjects, bounds = self.results.problem.dataset.subjects, {}
        for name, is_positive in (("sensitivity", True), ("specificity", False)):
            intervals = []
            for label in get_scored_classes(self.target.n_scores):
                mask = (self.target.values == label) == is_positive
                rate = np.mean((predicted[mask] == label) == is_positive)
                n_effective = len(np.unique(subjects[mask])) / inflation
                intervals.append(compute_wilson_interval(rate, n_effective))
            bounds[f"{name}_low"], bounds[f"{name}_high"] = np.mean(intervals, axis=0)
        return bounds

    def _list_prevalences(self, stated: Sequence[float]) -> list[float]:
        """Return the `stated` prevalences, or else the cohort's. A multiclass task has none."""
        if len(self.task.classes) != 2:
            return []
        return list(dict.fromkeys(stated)) or [float(self._prevalence[1])]

    def _compute_calibration_curve(self, nested: pd.DataFrame) -> list[Row]:
        n_subjects = nested["subject"].nunique()
        points = compute_reliability_curve(
            *self._get_probabilities(nested), self._prevalence, n_subjects
        )
        return [
            {"class": self.task.classes[label], "probability": probability, "observed": observed}
            | {"prevalence": self._prevalence[label]}
            for label, probability, observed in points
        ]

    def _compute_predictive_values(self, stated: Sequence[float]) -> list[Row]:
        """Apply Bayes's rule. A bound uses that bound of both sensitivity and specificity."""
        rows = []
        for prevalence in self._list_prevalences(stated):
            rates = self.results.get_pooled_metrics(ENSEMBLE) | self._compute_rate_bounds(ENSEMBLE)
            row = {"prevalence": prevalence, "stated": bool(stated)}
            for name, prior, rate, opposite_rate in (
                ("ppv", prevalence, "sensitivity", "specificity"),
                ("npv", 1 - prevalence, "specificity", "sensitivity"),
            ):
                for suffix in ("", "_low", "_high"):
                    correct = prior * rates[rate + suffix]
                    incorrect = (1 - prior) * (1 - rates[opposite_rate + suffix])
                    row[name + suffix] = correct / (correct + incorrect or np.nan)
            rows.append(row)
        return rows

    def _compute_net_benefit(self, nested: pd.DataFrame, stated: Sequence[float]) -> list[Row]:
        """Return the net benefit (Vickers and Elkin) of treating at each risk threshold."""
        probabilities, labels = self._get_probabilities(nested)
        rows = []
        for prevalence in self._list_prevalences(stated):
            weighted = probabilities / self._prevalence * [1 - prevalence, prevalence]
            is_treated = (weighted[:, 1] / weighted.sum(axis=1))[:, None] >= RISK_THRESHOLDS
            cost = (1 - prevalence) * RISK_THRESHOLDS / (1 - RISK_THRESHOLDS)
            fpr, tpr = (is_treated[labels == label].mean(axis=0) for label in (0, 1))
            curves = RISK_THRESHOLDS, prevalence * tpr - cost * fpr, prevalence - cost
            rows += [
                {"prevalence": prevalence, "threshold": threshold}
                | {"net_benefit": benefit, "act_on_all": treat_all}
                for threshold, benefit, treat_all in zip(*curves, strict=True)
            ]
        return rows

    def _find_misclassified(self, predictions: pd.DataFrame, cohort: Cohort) -> dict[str, list]:
        """Return the subjects with errors in the nested folds or repeats, worst rate first."""
        probabilities, labels = self._get_probabilities(predictions)
        is_error = predictions["label"] != predictions["predicted"]
        # Ties are ordered at equal priors, so that the rarest class does not always come first.
        ratios, true_class = probabilities / self._prevalence, (np.arange(len(labels)), labels)
        rows = predictions.assign(
            wrong=is_error,
            probability=probabilities[true_class],
            balanced=ratios[true_class] / ratios.sum(axis=1),
            flagged=predictions["id"].isin(cohort.flagged_rows["id"]),
        )
        keys = ["subject", "label"]
        by_subject = rows.groupby(keys).agg(
            tested=("wrong", "size"),
            wrong=("wrong", "sum"),
            probability=("probability", "mean"),
            balanced=("balanced", "mean"),
            flagged=("flagged", "any"),
        )
        errors = rows[is_error].value_counts([*keys, "predicted"]).reset_index()
        table = errors.drop_duplicates(keys)[[*keys, "predicted"]].join(by_subject, on=keys)
        error_rates = table["wrong"] / table["tested"]
        order = np.lexsort([table.pop("balanced"), -table["wrong"], -error_rates])
        return table.iloc[order].to_dict("list")

    def _compute_class_aucs(self) -> list[Row]:
        """Return a multiclass task's one-versus-rest AUCs, whose mean can hide one at chance."""
        rows = []
        for method in self.results.methods if self.target.n_scores > 1 else ():
            held_out = self.results.get_held_out(method, "nested")
            for label, name in enumerate(self.task.classes):
                auc = self.results.get_estimates(method)["auc"].by_class[label]
                low, high = self.compute_bounds(held_out, "auc", auc, label)
                rows.append(
                    {"method": method, "class": name}
                    | {"auc": auc.value, "auc_low": low, "auc_high": high}
                )
        return rows


def compute_held_out_probabilities(
    held_out: HeldOutScores, labels: IntArray, prevalence: FloatArray
) -> FloatArray:
    """Return class probabilities, shape (n_held_out, n_classes).

    Each split's logistic slope is fitted to its inner scores, so no test subject influences it.
    All splits share one `prevalence`: a training fold's own is lower for the held-out class, so
    it would reveal the held-out label.
    """
    inner_margins = np.zeros((len(held_out.splits), len(labels), held_out.scores.shape[1]))
    train_mask = np.zeros(inner_margins.shape[:2], bool)
    for index, selection in enumerate(held_out.selections):
        train = held_out.splits[index].train
        inner_margins[index, train] = selection.inner_scores + selection.balancing_shift
        train_mask[index, train] = True
    slopes = fit_calibration_slopes(inner_margins, labels, train_mask).tolist()
    if any(selection.link for selection in held_out.selections):
        return np.concatenate(
            [
                item.link.compute_probabilities(item.scores, slope, prevalence, prevalence)
                if item.link
                else compute_probabilities(item.scores + item.offset, slope, prevalence)
                for item, slope in zip(held_out.selections, slopes, strict=True)
            ]
        )
    row_slopes = held_out.repeat_per_row(slopes)[:, None]
    return compute_probabilities(held_out.balanced_margins, row_slopes, prevalence)
