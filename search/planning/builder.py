"""Build the study plan. Every configuration error is raised here, before Ray starts."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from search.cohort import load_cohort, resolve_tasks
from search.cohort.model import Cohort, Task
from search.config.messages import StudyError
from search.config.options import suggest_name
from search.config.space import GridOptions, SpaceConfig
from search.config.study import PaperProtocolConfig, ScopeConfig, Study
from search.planning.cost import check_plan_size, check_split_count
from search.planning.custom_estimators import probe_custom_estimators
from search.planning.grids import (
    DIMENSIONS,
    NO_EMBEDDING,
    check_candidate_count,
    complete_space,
    list_blocks,
    list_embeddings,
    resolve_space,
)
from search.planning.layout import FeatureLayout, extract_task_features, hash_subjects
from search.planning.nuisance import describe_missingness, plan_nuisance_adjustment
from search.planning.plan import PlannedSearch, StudyPlan
from search.planning.splits import (
    assign_site_folds,
    build_outer_splits,
    build_repeat_splits,
    check_training_sizes,
    resolve_scheme,
)
from search.wording.procedures import describe_approximations
from trials.dataset import Dataset
from trials.learners import LEARNERS
from trials.learners.lda import LdaScorer
from trials.learners.scorers import LinearScorer
from trials.model_selection.joint import JointDataset
from trials.model_selection.selection import ENSEMBLE, list_methods
from trials.model_selection.splits import Split, subsample_training
from trials.problem import CandidateBlock, EvaluationProtocol, SearchProblem

MAX_FEATURES_FOR_IMPORTANCE = 1000


def build_plan(study: Study) -> StudyPlan:
    """Load the cohort, and return the validated plan of all searches of `study`."""
    cohort = load_cohort(study.data, study.tasks, study.positive)
    tasks = resolve_tasks(cohort, study.tasks, study.positive)
    study = _resolve_study(study, cohort, tasks)
    planner = _SearchPlanner(study, cohort, tasks)
    searches = [search for task in tasks for search in planner.plan_task(task)]
    if paper := study.evaluation.paper:
        searches += [
            planner.plan_paper_search(search, paper)
            for search in searches
            if _is_in_scope(paper, search.task, search.features) and not search.parts
        ]
    notices = (
        *cohort.notices,
        *(notice for task in tasks for notice in task.notices),
        *planner.notices,
        *(notice for search in searches for notice in probe_custom_estimators(search.problem)),
        *describe_approximations(searches),
    )
    plan = StudyPlan(study, cohort, tuple(tasks), tuple(searches), tuple(dict.fromkeys(notices)))
    _check_references(plan)
    check_plan_size(plan)
    return plan


def _resolve_study(study: Study, cohort: Cohort, tasks: Sequence[Task]) -> Study:
    """Resolve defaults and ranges. Grids are sized once, so that all folds search the same ones."""
    n_rows = min(len(task.rows) for task in tasks)

    def resolve(space: SpaceConfig, option_path: str) -> SpaceConfig:
        return resolve_space(space, n_rows, study.seed, option_path, cohort.target_type)

    feature_sets = dict(cohort.data.features)
    for name, feature_set in feature_sets.items():
        if feature_set.space is not None:
            space = resolve(feature_set.space, f"data.features.{name}.space")
            feature_sets[name] = feature_set.model_copy(update={"space": space})
    first_path = study.data.tables[0].path
    resolved = {
        "name": study.name or (first_path.stem if first_path else None),
        "data": cohort.data.model_copy(update={"features": feature_sets}),
        "tasks": [list(task.classes) for task in tasks if task.classes] or None,
        "positive": None,
        "space": resolve(complete_space(study.space, cohort.target_type), "space"),
    }
    return study.model_copy(update=resolved)


class _SearchPlanner:
    """Plans the searches of a resolved study. All feature sets of a task share its splits."""

    def __init__(self, study: Study, cohort: Cohort, tasks: Sequence[Task]) -> None:
        self._study, self._cohort = study, cohort
        self._n_searches = len(tasks) * len(cohort.feature_sets)
        self._subjects = hash_subjects(cohort.groups)
        self._splits_by_task: dict[str, list[Split]] = {}
        self._part_names = {
            name: feature_set.combine
            for name, feature_set in study.data.features.items()
            if feature_set.combine
        }
        self.notices: list[str] = []

    def plan_task(self, task: Task) -> list[PlannedSearch]:
        """Return one search for each feature set, in the cohort's order."""
        names = self._cohort.feature_sets
        searches = {
            name: self._plan_search(task, name) for name in names if name not in self._part_names
        }
        return [
            searches.get(name)
            or self._plan_search(task, name, [searches[part] for part in self._part_names[name]])
            for name in names
        ]

    def plan_paper_search(self, nested: PlannedSearch, paper: PaperProtocolConfig) -> PlannedSearch:
        """Return the counterpart of the search `nested` under the optimistic protocol `paper`."""
        task, dataset, rows = nested.task, nested.problem.dataset, nested.rows
        if paper.split_by == "row":
            dataset = replace(dataset, subjects=hash_subjects(self._cohort.ids[rows]))
        if paper.complete_rows:
            complete = np.flatnonzero(~np.isnan(dataset.feature_data.features.values).any(axis=1))
            dataset, rows = dataset.take(complete), rows[complete]
        all_rows = np.arange(len(rows))
        splits = [Split("selection", 1, all_rows, all_rows)]
        check_training_sizes(task, dataset, splits, "evaluation.paper.complete_rows")
        if paper.scores == "repeats":
            splits = build_repeat_splits(task, dataset, self._study.evaluation, self._study.seed)
        if not splits:
            raise StudyError("`evaluation.paper.scores: repeats` needs evaluation.repeats above 0.")
        protocol = replace(
            nested.problem.protocol,
            refit_all=False,
            balanced=paper.balanced,
            otsu=paper.threshold == "otsu",
        )
        blocks = self._build_blocks(task, nested.features, nested.layout, splits, paper.dimensions)
        problem = SearchProblem(dataset, tuple(splits), blocks, protocol)
        return PlannedSearch(
            task, nested.features, nested.layout, rows, self._cohort.subjects[rows], paper.scores,
            nested.inner, problem, paper=True,
        )  # fmt: skip

    def _plan_search(
        self, task: Task, feature_set: str, parts: Sequence[PlannedSearch] = ()
    ) -> PlannedSearch:
        cohort, evaluation = self._cohort, self._study.evaluation
        layout = FeatureLayout.from_cohort(cohort, feature_set, task.rows)
        feature_data = extract_task_features(cohort, task, layout, evaluation)
        dataset = Dataset.from_target(feature_data, task.target, self._subjects[task.rows])
        outer = resolve_scheme(evaluation.outer, dataset)
        inner = resolve_scheme(evaluation.inner, dataset)
        splits = self._build_splits(task, feature_set, dataset, outer)
        protocol = EvaluationProtocol(
            n_inner_folds=inner if isinstance(inner, int) else None,
            refit_all=evaluation.refit == "all",
            otsu=evaluation.threshold == "otsu",
            seed=self._study.seed,
        )
        if parts:
            dataset = JointDataset.from_parts(dataset, [part.problem.dataset for part in parts])
            blocks = self._build_joint_blocks(task, parts)
        else:
            blocks = self._build_blocks(task, feature_set, layout, splits)
        importance = evaluation.importance
        if importance is None:
            importance = len(layout.features) <= MAX_FEATURES_FOR_IMPORTANCE
        site, site_codes = task.site_name, task.site_codes
        if outer == "site":
            site, site_codes = cohort.site, assign_site_folds(cohort, task, dataset)
        sets = [part.features for part in parts] or [feature_set]
        nuisance = plan_nuisance_adjustment(cohort, task, dataset.subjects, site_codes, sets)
        self.notices += describe_missingness(nuisance, task)
        problem = SearchProblem(dataset, tuple(splits), blocks, protocol, site_codes, nuisance)
        n_permutations = evaluation.permutations
        # A combined set reuses its parts' permuted runs, which are valid only in its own strata.
        if n_permutations and not all(_has_equal_strata(problem, part.problem) for part in parts):
            n_permutations = 0
            self.notices.append(
                f"In {task.name}, the combined set {feature_set!r} and its parts are adjusted for "
                "different variables, so they cannot share `evaluation.permutations`. Its p-value "
                "is that of the default association test."
            )
        return PlannedSearch(
            task, feature_set, layout, task.rows, cohort.subjects[task.rows], outer, inner, problem,
            n_permutations, importance and not parts, site=site, parts=tuple(parts),
        )  # fmt: skip

    def _build_splits(
        self, task: Task, feature_set: str, dataset: Dataset, outer: str | int
    ) -> list[Split]:
        evaluation, seed = self._study.evaluation, self._study.seed
        if task.name not in self._splits_by_task:
            check_split_count(dataset, outer, evaluation, self._n_searches)
            self._splits_by_task[task.name] = [
                *build_outer_splits(self._cohort, task, dataset, outer, seed),
                *build_repeat_splits(task, dataset, evaluation, seed),
                Split("final", 1, np.arange(len(task.rows)), np.arange(0)),
            ]
        splits, curve = self._splits_by_task[task.name], evaluation.learning_curve
        # The learning curve of a combined set needs the same splits in its parts.
        combined = [name for name, parts in self._part_names.items() if feature_set in parts]
        if not (curve and any(_is_in_scope(curve, task, n) for n in (feature_set, *combined))):
            return splits
        subsampled = [
            subsample_training(dataset, split, fraction, seed)
            for fraction in sorted(set(curve.shares) - {1})
            for split in splits
            if split.purpose == "nested"
        ]
        check_training_sizes(task, dataset, subsampled, "evaluation.learning_curve.shares")
        return [*splits, *subsampled]

    def _build_blocks(
        self,
        task: Task,
        feature_set: str,
        layout: FeatureLayout,
        splits: Sequence[Split],
        dimensions: int | None = None,
    ) -> tuple[CandidateBlock, ...]:
        override, shared = self._study.data.features[feature_set].space, self._study.space
        grids: GridOptions = (override and override.embeddings) or shared.embeddings or {}
        learners: GridOptions = (override and override.classifiers) or shared.classifiers or {}
        check_candidate_count(grids, learners)
        if dimensions is not None:
            fixed = {DIMENSIONS: [dimensions]}
            grids = {
                name: grid | fixed if DIMENSIONS in grid else grid for name, grid in grids.items()
            }
        n_rows = min(len(split.train) for split in splits if split.purpose == splits[0].purpose)
        n_columns = layout.n_encoded_features
        embeddings, dropped = list_embeddings(grids, n_rows, n_columns)
        size = f"{task.name} ({feature_set}) trains on {n_rows} rows of {n_columns} columns"
        if not embeddings:
            raise StudyError(
                f"No candidate is possible: {size}, too few for {'; '.join(dropped[:5])}. "
                "Request fewer neighbors or dimensions."
            )
        if dropped:
            more = f" and {len(dropped) - 5} more" if len(dropped) > 5 else ""
            self.notices.append(f"{size}, so these are dropped: {'; '.join(dropped[:5])}{more}.")
        if self._study.evaluation.baseline and NO_EMBEDDING not in grids:
            (baseline,), _ = list_embeddings({NO_EMBEDDING: {}}, n_rows, n_columns)
            embeddings.insert(0, replace(baseline, searched=False))
        screen = bool((override or shared).screen)
        return list_blocks(embeddings, learners, task.target.target_type, screen)

    def _build_joint_blocks(
        self, task: Task, parts: Sequence[PlannedSearch]
    ) -> tuple[CandidateBlock, ...]:
        """Return the study's linear learners, or else the simplest one, without an embedding."""
        space, target = self._study.space, task.target
        linear = {
            name: learner.default_grid
            for name, learner in LEARNERS[target.target_type].items()
            if learner.scorer_type is LinearScorer
            or (learner.scorer_type is LdaScorer and target.n_scores == 1)
        }
        learners = {
            name: grid for name, grid in (space.classifiers or {}).items() if name in linear
        } or dict([next(iter(linear.items()))])
        n_columns = sum(part.layout.n_encoded_features for part in parts)
        embeddings, _ = list_embeddings({NO_EMBEDDING: {}}, len(task.rows), n_columns)
        return list_blocks(embeddings, learners, target.target_type, bool(space.screen))


def _has_equal_strata(first: SearchProblem, second: SearchProblem) -> bool:
    if first.strata is None or second.strata is None:
        return first.strata is second.strata
    return np.array_equal(first.strata, second.strata)


def _is_in_scope(scope: ScopeConfig, task: Task, feature_set: str) -> bool:
    has_task = scope.tasks is None or any(_matches_task(classes, task) for classes in scope.tasks)
    return has_task and (scope.features is None or feature_set in scope.features)


def _matches_task(classes: Sequence[str], task: Task) -> bool:
    return set(map(str.casefold, classes)) == set(map(str.casefold, task.classes))


def _check_references(plan: StudyPlan) -> None:
    """Raise StudyError if `evaluation` names an unknown feature set, task or method."""
    evaluation, feature_sets = plan.study.evaluation, list(plan.cohort.feature_sets)

    def check_name(option: str, name: str, valid: Sequence[str]) -> None:
        if name not in valid:
            suggestion = suggest_name(name, valid)
            raise StudyError(f"evaluation.{option}: there is no {name!r}. {suggestion}")

    scopes = {"paper": evaluation.paper, "learning_curve": evaluation.learning_curve}
    for option, scope in scopes.items():
        for name in (scope and scope.features) or []:
            check_name(f"{option}.features", name, feature_sets)
            if option == "paper" and plan.study.data.features[name].combine:
                raise StudyError(f"evaluation.paper.features: name the parts of {name!r} instead.")
        for classes in (scope and scope.tasks) or []:
            if not any(_matches_task(classes, task) for task in plan.tasks):
                task_names = [task.name for task in plan.tasks]
                check_name(f"{option}.tasks", " vs ".join(classes), task_names)
    reference_set = evaluation.reference.features or feature_sets[0]
    check_name("reference.features", reference_set, feature_sets)
    for search in plan.searches:
        if search.features == reference_set and not search.paper:
            methods = [ENSEMBLE] if search.parts else [m.name for m in list_methods(search.problem)]
            check_name("reference.method", evaluation.reference.method, methods)
