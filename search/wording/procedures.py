"""Describe how a study is fitted and evaluated, for procedures.csv and the plan's notices.

The sentences are stored with the results, so that a later release, whose procedures may differ,
still reports the ones that produced the numbers.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

import pandas as pd

from embeddings import landmarks
from search.config.messages import format_count, format_list
from search.config.study import Study
from search.wording.targets import TARGET_WORDINGS
from trials.inference.association import N_ASSOCIATION_PERMUTATIONS
from trials.inference.intervals import ALPHA
from trials.learners.scorers import GaussianScorer
from trials.targets import TARGET_TYPES

if TYPE_CHECKING:
    from search.planning.layout import FeatureLayout
    from search.planning.plan import PlannedSearch, StudyPlan
    from search.storage.directory import Manifest
    from search.storage.results import Results

_NEW_SITE_TREATMENTS = {
    "controls": "was shifted so that its controls' mean was that of the training controls",
    "all": "was shifted so that its mean was that of all training rows",
    "as_is": "was taken as it was, with no shift of its own",
}
_FORMAT_1_ENSEMBLE_SIZE = 10


def build_procedures_table(plan: StudyPlan) -> pd.DataFrame:
    """Return procedures.csv: the columns `topic` and `text`, for each topic that applies."""
    searches = [search for search in plan.searches if not search.paper]
    sentences_by_topic = {
        "preprocessing": _describe_preprocessing(plan, searches),
        "fitting": _describe_fitting(plan, searches),
        "choice": _describe_selection(plan, searches),
        "interval": _describe_intervals(plan),
        "chance": _describe_permutation_test(plan, searches),
        "gain": _describe_gain_rule(plan, searches),
        "calibration": _describe_calibration(plan, searches),
        "importance": _describe_importance(plan, searches),
    }
    rows = [
        (topic, text)
        for topic, sentences in sentences_by_topic.items()
        if (text := join_sentences(sentences))
    ]
    return pd.DataFrame(rows, columns=["topic", "text"])


def get_procedure(results: Results, topic: str) -> str:
    """Return the text that a study stored for `topic`, or "" if there is none."""
    return " ".join(results.procedures["text"][results.procedures["topic"] == topic])


def join_sentences(sentences: Iterable[str]) -> str:
    """Return the non-empty `sentences` as one paragraph."""
    return " ".join(filter(None, sentences))


def describe_approximations(searches: Iterable[PlannedSearch]) -> Iterator[str]:
    """Yield a notice for each search that is large enough to need landmark approximations."""
    for search in searches:
        blocks = search.problem.blocks
        families = dict.fromkeys(block.embedding.family for block in blocks)
        titles = [family.title for family in families if family.has_graph]
        if any(block.learner_grid.learner.scorer_type is GaussianScorer for block in blocks):
            titles.append("Gaussian kernels")
        if titles and landmarks.needs_landmarks(len(search.rows)):
            learns_metric = any(family.learns_metric for family in families)
            pairs = ", and PGDM learns from a draw of the pairs" if learns_metric else ""
            yield (
                f"{search.task.name} is large, so these are approximated in every fit to more "
                f"than {landmarks.MAX_EXACT_ROWS:,} rows: {', '.join(titles)}. They relate each "
                f"row to a random draw of the training rows{pairs}. The reported scores are those "
                "of the approximations."
            )


def _describe_preprocessing(plan: StudyPlan, searches: Sequence[PlannedSearch]) -> Iterator[str]:
    yield (
        "Every step of preprocessing was learned from a fold's training rows alone. A missing "
        "value was imputed with the median, and a category was coded as indicators. An outlier, a "
        "value over three times as far from the median as any ordinary training value, was "
        "clipped to the furthest ordinary one."
    )
    uncombined = [search for search in searches if not search.parts]
    searches_by_corrections: dict[str, list[PlannedSearch]] = {}
    for search in uncombined:
        corrections = "; ".join(_describe_corrections(search.layout))
        searches_by_corrections.setdefault(corrections, []).append(search)
    for corrections, group in searches_by_corrections.items():
        task_counts = Counter(search.features for search in group)
        names = dict.fromkeys(
            f"“{search.features}” for {search.task.name}"
            if task_counts[search.features] < len(plan.tasks)
            else f"“{search.features}”"
            for search in group
        )
        corrections = corrections or "nothing was corrected for site, head size or confounds"
        yield f"In {format_list(names, 100)}, {corrections}."
    evaluation = plan.study.evaluation
    if evaluation.outer == "site" and any(search.layout.harmonized for search in uncombined):
        yield f"A held-out site {_NEW_SITE_TREATMENTS[evaluation.new_sites or 'as_is']}."
    yield "Columns were then standardised."


def _describe_corrections(layout: FeatureLayout) -> Iterator[str]:
    corrected = format_count(len(layout.corrected), "feature")
    if layout.harmonized:
        yield f"ComBat aligned {len(layout.harmonized)} sites ({layout.site}) in {corrected}"
    if layout.head_size:
        scaled = format_count(len(layout.scaled_by_head), "feature")
        yield f"head size ({layout.head_size}) was regressed out of {scaled} that scale with it"
    if layout.confounds:
        confounds = format_list(layout.confounds, 100)
        yield f"the effects of {confounds} were regressed out of {corrected}"
    if layout.uncorrected:
        yield f"{format_list(layout.uncorrected, 100)} stayed among the features, uncorrected"


def _describe_fitting(plan: StudyPlan, searches: Sequence[PlannedSearch]) -> Iterator[str]:
    blocks = [block for search in searches for block in search.problem.blocks]
    learners = (block.learner_grid.learner for block in blocks)
    custom = format_list(dict.fromkeys(learner.name for learner in learners if learner.is_custom))
    if TARGET_WORDINGS[plan.target_type].weights_classes:
        exception = f" but those of {custom}" if custom else ""
        yield f"Classes were weighted equally in every fit{exception}."
    if custom:
        yield (
            f"The custom estimators ({custom}) had at most five inner folds of subjects, and no "
            "weights but their own."
        )
    families = (block.embedding.family for block in blocks)
    for title in dict.fromkeys(family.title for family in families if family.uses_labels):
        yield f"As {title} learns from labels, its inner scores were cross-fitted."


def _describe_selection(plan: StudyPlan, searches: Sequence[PlannedSearch]) -> Iterator[str]:
    metric = TARGET_TYPES[plan.target_type].metric_title
    yield (
        "In each outer fold, a family's candidates were blended with weights that rise with their "
        f"inner {metric}, and the families' blends were weighted by the mean of such a weight "
        "and one from non-negative least squares on their inner scores. That ensemble is the "
        f"study's result. The single candidate with the highest inner {metric}, ties going to the "
        "simpler, is reported beside it."
    )
    if any(block.screening_rule for search in searches for block in search.problem.blocks):
        yield (
            "Within each fold, the search was screened. A cross-fitted vote of neighbours picked "
            "one learned metric, if any was searched. The simplest model picked each embedding's "
            "setting, and the other models were fitted to that setting alone."
        )
        yield TARGET_WORDINGS[plan.target_type].screening
    if any(search.parts for search in searches):
        yield (
            "A combined set blended, in the same way, the ensembles of its parts and a joint "
            "linear model of all their columns. In that model, each part kept its own corrections "
            "and was scaled to the same total variance."
        )


def _describe_intervals(plan: StudyPlan) -> Iterator[str]:
    wording = TARGET_WORDINGS[plan.target_type]
    yield (
        f"The 95% interval of a nested {TARGET_TYPES[plan.target_type].metric_title} rested on "
        f"{wording.variance_estimator}, with a subject's rows as one unit, and on the covariance "
        "that refitting in every fold adds, as estimated from the inner scores."
    )
    yield wording.upper_bound
    if plan.study.evaluation.outer == "site":
        yield "As whole sites were held out, it was at least as wide as a jackknife's over sites."
    yield wording.secondary_intervals


def _describe_permutation_test(plan: StudyPlan, searches: Sequence[PlannedSearch]) -> Iterator[str]:
    metric = TARGET_TYPES[plan.target_type].metric_title
    if n_reruns := plan.study.evaluation.permutations:
        yield (
            f"The permutation test shuffled labels between subjects {n_reruns:,} times and reran "
            f"the whole search, so it tests each method's own {metric}."
        )
        exceptions = (f"“{search.features}”" for search in searches if not search.n_permutations)
        if names := format_list(dict.fromkeys(exceptions)):
            yield (
                f"Where {names} and its parts were adjusted for different variables, "
                f"{N_ASSOCIATION_PERMUTATIONS:,} shuffles tested its measures for any association "
                "with the label instead."
            )
    else:
        yield (
            f"The permutation test shuffled labels between subjects {N_ASSOCIATION_PERMUTATIONS:,} "
            "times. It tests for any association between the measures and the label, not this "
            f"model's {metric}."
        )
    yield f"“Better than chance” needs p ≤ {ALPHA:g} and a nested {metric} above chance."
    if not n_reruns:
        yield "For a single family, its interval must lie above chance too."
    if sites := format_list(dict.fromkeys(search.site for search in searches if search.site)):
        yield f"Labels were shuffled within {sites}, and the {metric} must exceed chance there too."
    if variables := _format_nuisance_variables(searches):
        yield (
            f"Where {variables} predicted the label, labels were shuffled within strata of that "
            f"prediction, and the {metric} within those strata must exceed chance too."
        )
    if plan.study.evaluation.outer == "site":
        yield "As sites were held out, that result's interval over sites must lie above chance."


def _format_nuisance_variables(searches: Sequence[PlannedSearch]) -> str:
    adjustments = filter(None, (search.problem.nuisance for search in searches))
    return format_list(dict.fromkeys(name for item in adjustments for name in item.names), 100)


def _describe_gain_rule(plan: StudyPlan, searches: Sequence[PlannedSearch]) -> Iterator[str]:
    yield (
        "A gain is the difference of two nested results on the same subjects, with an interval of "
        "the same kind. It “helps” if the interval lies above 0, is “no useful gain” if it lies "
        f"below {plan.study.evaluation.margin:g}, and is otherwise “undecided”. Where a "
        "question has k > 2 main comparisons, their intervals are at the level 1 − 0.1 / k. The "
        "other comparisons are exploratory."
    )
    if any(search.site for search in searches):
        yield "To help, it must also show within sites."
    if variables := _format_nuisance_variables(searches):
        yield f"Where {variables} predicted the label, it must also show within those strata."


def _describe_calibration(plan: StudyPlan, searches: Sequence[PlannedSearch]) -> Iterator[str]:
    wording = TARGET_WORDINGS[plan.target_type]
    yield wording.calibration
    blocks = (block for search in searches for block in search.problem.blocks)
    if any(block.learner_grid.learner.is_custom for block in blocks):
        yield wording.custom_calibration


def _describe_importance(plan: StudyPlan, searches: Sequence[PlannedSearch]) -> Iterator[str]:
    if any(search.importance for search in searches):
        yield (
            "A feature's importance was the rise in the ensemble's held-out "
            f"{TARGET_WORDINGS[plan.target_type].importance_loss} when training subjects' values "
            "were substituted for it."
        )


def describe_format_1_procedures(manifest: Manifest, study: Study) -> Iterator[tuple[str, str]]:
    """Yield the (topic, text) rows of procedures.csv, which format 1 did not store."""
    data, evaluation = study.data, study.evaluation
    holds_out_sites = evaluation.outer == "site"
    steps = ["Missing values were imputed with the median", "categories were coded as indicators"]
    if data.harmonize:
        steps.append(f"differences between sites ({data.site}) were removed with ComBat")
    if data.head_size:
        steps.append("volumes were corrected for head size")
    if data.confounds:
        steps.append(f"the effects of {format_list(data.confounds, 100)} were regressed out")
    preprocessing = format_list([*steps, "columns were standardised"])
    yield "preprocessing", f"{preprocessing}, all as learned from each fold's training subjects."

    fitting = "Classes were weighted equally in every fit."
    spaces = [study.space, *(feature_set.space for feature_set in data.features.values())]
    if any("pgdm_isomap" in (space.embeddings or ()) for space in spaces if space):
        fitting += " As PGDM with Isomap learns from labels, its inner scores were cross-fitted."
    yield "fitting", fitting

    sizes = {min(_FORMAT_1_ENSEMBLE_SIZE, search.n_candidates) for search in manifest.searches}
    fewer = ", or all where there were fewer" if len(sizes) > 1 else ""
    yield (
        "choice",
        "In each outer fold the candidate with the highest pooled inner AUC was chosen, ties going "
        "to the simpler. That is the study's result. The ensemble averaged the best "
        f"{max(sizes)}{fewer}.",
    )
    jackknife = ", or than a jackknife's over the held-out sites" if holds_out_sites else ""
    yield (
        "interval",
        "The 95% interval of an AUC used 2 times the standard error of a stratified bootstrap of "
        "subjects (2,000 draws), an empirical allowance for the refitting, and was never narrower "
        f"than Newcombe's score interval{jackknife}.",
    )
    rule = (
        f"at p ≤ 0.05 in a test that shuffled labels between subjects {evaluation.permutations:,} "
        "times and reran the selection."
        if evaluation.permutations
        else "if its AUC exceeded 0.5 by 3.92 standard errors, taking the larger of the "
        "bootstrap's and that under chance."
    )
    within_sites = " Chance was judged within sites." if holds_out_sites else ""
    yield "chance", f"A method was called better than chance {rule}{within_sites}"
    yield (
        "gain",
        "Gains in AUC were tested on the repeats with the one-sided Nadeau–Bengio test and Holm's "
        "correction over all of a search's comparisons, at 0.05; a gain also had to show in the "
        "nested AUC. One that did not pass is “undecided”."
        if evaluation.repeats
        else "Gains in AUC were not tested, as that took repeats.",
    )
    yield (
        "calibration",
        "A held-out score became a probability by a logistic slope that was fitted to the held-out "
        "scores of other subjects, in five blocks.",
    )
    yield (
        "importance",
        "A feature's importance was the rise in the winners' held-out log loss, with classes "
        "weighted equally, when training subjects' values were substituted for it.",
    )
