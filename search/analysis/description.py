"""Tables that describe the cohort: groups, map, confounds, participant flow and missing values.

None of them depends on a search result or enters a model.
"""

from collections.abc import Iterator, Mapping
from itertools import chain, combinations

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

from search.analysis import TARGET_ANALYSES
from search.analysis.base import Groups, Row
from search.analysis.search_results import concat_tables
from search.analysis.variables import classify_variable, compare_samples, get_site_variables
from search.cohort.model import Cohort, Task
from search.cohort.names.inference import infer_role, is_subject_trait
from search.planning.layout import FeatureLayout, hash_subjects
from search.planning.plan import StudyPlan
from trials.dataset import BoolArray, FloatArray, IntArray
from trials.families import FAMILIES
from trials.families.base import EmbeddingData
from trials.model_selection.splits import create_rng
from trials.preprocessing import fit_preprocessor

MAX_MAP_SUBJECTS = 1000
MAX_PROFILE_FEATURES = 500
MIN_SIZE_FEATURES = 5  # volumes or areas, for their median to approximate head size


def describe_cohort(plan: StudyPlan) -> dict[str, pd.DataFrame]:
    """Return the tables groups, group_tests, cohort_map and profiles, from first visits."""
    analysis = TARGET_ANALYSES[plan.target_type]
    used_rows = _get_used_rows(plan)
    groups = analysis.group_rows(plan, used_rows[_mask_first_visits(plan.cohort, used_rows)])
    disjoint = _select_disjoint_groups(groups)
    comparisons: list[tuple[str, ...]] = [tuple(disjoint)] if len(disjoint) > 2 else []
    comparisons += [pair for pair in combinations(groups, 2) if not _has_overlap(groups, *pair)]
    summaries: list[Row] = [
        {"kind": "size", "group": name, "n": len(rows), "in_overall_test": name in disjoint}
        for name, rows in groups.items()
    ]
    tests = []
    for variable, kind, values in _list_group_variables(plan, groups):
        samples = {name: values.iloc[rows].dropna() for name, rows in groups.items()}
        keys = {"variable": variable, "kind": kind}
        summaries += [keys | row for row in _summarize_samples(samples, kind)]
        for names in comparisons:
            group, other = names if len(names) == 2 else (None, None)
            test, p = compare_samples([samples[name] for name in names], kind, plan.study.seed)
            tests.append(keys | {"group": group, "other_group": other, "test": test, "p": p})
    columns = ["variable", "kind", "level", "group", "n", "mean", "sd", "count", "in_overall_test"]
    with threadpool_limits(1):  # rounding errors must not depend on the thread count
        cohort_map = _build_cohort_map(plan, analysis.refine_map_groups(plan, disjoint))
    return {
        "groups": pd.DataFrame(summaries, columns=columns),
        "group_tests": pd.DataFrame(tests),
        "cohort_map": cohort_map,
        "profiles": _build_profiles_table(plan.cohort, cohort_map),
    }


def build_confounds_table(plan: StudyPlan) -> pd.DataFrame:
    """Return how well each nuisance variable predicts the target, and which sets remove it."""
    cohort, analysis, table = plan.cohort, TARGET_ANALYSES[plan.target_type], []
    # A clinical score is an outcome of the disease, not a confound.
    traits = [
        name
        for name in cohort.descriptive_columns
        if is_subject_trait(name) and not infer_role(name)
    ]
    sites = {name: ("category", values) for name, values in get_site_variables(cohort).items()}
    for task in plan.tasks:
        removed = {
            search.features: _list_removed_variables(search.layout)
            for search in plan.searches
            if search.task is task and not (search.paper or search.parts)
        }
        is_first = _mask_first_visits(cohort, task.rows)
        rows = task.rows[is_first]
        names = [*cohort.inferred_age_columns, *traits, *chain(*removed.values())]
        variables = {name: classify_variable(cohort.table[name], rows) for name in names} | sites
        for name, (kind, column) in variables.items():
            values = column.iloc[rows]
            y = pd.Series(task.target.values[is_first], values.index)[values.notna()]
            removed_from = ", ".join(features for features in removed if name in removed[features])
            row = {"task": task.name, "variable": name, "removed_from": removed_from or None}
            scores = analysis.score_variable(task, y, values.dropna(), kind, plan.study.seed)
            table.append(row | {"subjects": len(y)} | scores)
    return pd.DataFrame(table)


def build_flow_table(plan: StudyPlan) -> pd.DataFrame:
    """Return the numbers of rows and subjects at each stage from the input tables to the tasks."""
    columns = ["stage", "task", "reason", "class", "site", "rows", "subjects"]
    return pd.DataFrame(_list_flow_stages(plan), columns=columns).astype({"subjects": "Int64"})


def build_missing_table(plan: StudyPlan) -> pd.DataFrame:
    """Return missing value counts for the columns that have any in the rows that tasks use."""
    cohort, used_rows = plan.cohort, _get_used_rows(plan)
    is_missing = cohort.table.isna()
    is_missing = is_missing.loc[:, is_missing.iloc[used_rows].any()]
    table = {
        "column": is_missing.columns,
        "is_feature": is_missing.columns.isin(set(chain(*cohort.feature_sets.values()))),
        "rows": len(used_rows),
        "missing": is_missing.iloc[used_rows].sum().to_numpy(),
    }
    for task in plan.tasks:
        for name, rows in _get_class_rows(task).items():
            table[f"missing_{name}"] = is_missing.iloc[rows].sum().to_numpy()
    return pd.DataFrame(table).sort_values("missing", ascending=False, kind="stable")


def _get_used_rows(plan: StudyPlan) -> IntArray:
    return np.unique(np.concatenate([task.rows for task in plan.tasks]))


def _get_class_rows(task: Task) -> Groups:
    labels = task.target.class_indices
    return {name: task.rows[labels == label] for label, name in enumerate(task.classes)}


def _mask_first_visits(cohort: Cohort, rows: IntArray) -> BoolArray:
    return ~pd.Index(cohort.subjects[rows]).duplicated()


def _list_removed_variables(layout: FeatureLayout) -> list[str]:
    site = layout.site if layout.harmonized else None
    return list(filter(None, [site, layout.head_size, *layout.confounds]))


def _list_flow_stages(plan: StudyPlan) -> Iterator[Row]:
    cohort = plan.cohort

    def count_rows(rows: IntArray) -> Row:
        return {"rows": len(rows), "subjects": len(set(cohort.subjects[rows]))}

    # A row that occurs in several tables is excluded from each of them, but counts once.
    excluded = cohort.excluded_rows
    excluded = excluded.assign(nth=excluded.groupby(["table", "id"], dropna=False).cumcount())
    reasons = excluded.drop_duplicates(["id", "nth"])["reason"].value_counts()
    all_rows = np.arange(len(cohort.ids))
    yield {"stage": "read", "rows": len(all_rows) + reasons.sum()}
    for reason, n_rows in reasons.items():
        yield {"stage": "excluded", "reason": reason, "rows": n_rows}
    yield {"stage": "eligible"} | count_rows(all_rows)
    unused = pd.Series(np.setdiff1d(all_rows, _get_used_rows(plan)))
    for label, members in unused.groupby(cohort.labels[unused]):
        yield {"stage": "unused", "class": label} | count_rows(members.to_numpy())
    sites = next(iter(get_site_variables(cohort).values()), pd.Series()).fillna("(blank)")
    for task in plan.tasks:
        keys, classes = {"stage": "analysed", "task": task.name}, _get_class_rows(task)
        yield keys | count_rows(task.rows)
        yield from (keys | {"class": name} | count_rows(rows) for name, rows in classes.items())
        for name, rows in classes.items() or [(None, task.rows)]:
            if len(sites):
                for site, members in pd.Series(rows).groupby(sites.iloc[rows].to_numpy()):
                    yield keys | {"class": name, "site": site} | count_rows(members.to_numpy())


def _select_disjoint_groups(groups: Groups) -> Groups:
    """Drop overlapping groups, keeping the smaller ones: sMCI and cMCI rather than MCI."""
    kept: list[str] = []
    for name in sorted(groups, key=lambda name: len(groups[name])):
        if len(groups[name]) and not any(_has_overlap(groups, name, other) for other in kept):
            kept.append(name)
    return {name: rows for name, rows in groups.items() if name in kept}


def _has_overlap(groups: Groups, first: str, second: str) -> bool:
    return bool(np.isin(groups[first], groups[second]).any())


def _list_group_variables(plan: StudyPlan, groups: Groups) -> Iterator[tuple[str, str, pd.Series]]:
    """Yield each variable's name, its kind, and its value in every cohort row."""
    cohort, rows = plan.cohort, np.concatenate(list(groups.values()))
    for name, values in TARGET_ANALYSES[plan.target_type].get_target_variables(cohort).items():
        yield name, "number", values
    for name in cohort.descriptive_columns:
        yield name, *classify_variable(cohort.table[name], rows)
    for name in cohort.annual_change:
        yield name, "annual change", cohort.annual_change[name].reindex(cohort.subjects)


def _summarize_samples(samples: Mapping[str, pd.Series], kind: str) -> Iterator[Row]:
    levels = sorted(set().union(*samples.values())) if kind == "category" else []
    for name, sample in samples.items():
        row = {"group": name, "n": len(sample)}
        if kind != "category":
            yield row | {"mean": sample.mean(), "sd": sample.std()}
        for level in levels:
            yield row | {"level": level, "count": (sample == level).sum()}


def _build_cohort_map(plan: StudyPlan, groups: Groups) -> pd.DataFrame:
    """Embed the main feature set in two dimensions without labels: by LLE if searched, or PCA."""
    cohort, seed = plan.cohort, plan.study.seed
    feature_set = next(iter(cohort.feature_sets))
    rows = np.concatenate(list(groups.values()))
    group_indices = np.repeat(np.arange(len(groups)), list(map(len, groups.values())))
    subjects = hash_subjects(cohort.subjects[rows])
    sampled = create_rng(seed, subjects, "map").permutation(len(rows))[:MAX_MAP_SUBJECTS]
    sampled = sampled[np.argsort(rows[sampled])]
    rows, group_indices = rows[sampled], group_indices[sampled]
    layout = FeatureLayout.from_cohort(cohort, feature_set)
    feature_data = layout.extract_features(cohort.table).take(rows)
    values = fit_preprocessor(feature_data).transform(feature_data)
    if values.shape[1] < 2:
        return pd.DataFrame()
    lle_settings = {
        embedding.hyperparameters
        for search in plan.searches
        for embedding in search.problem.embeddings
        if search.features == feature_set and embedding.family.name == "lle"
    }
    settings = [
        setting
        for setting in sorted(lle_settings, key=lambda setting: setting.get_complexity())
        if FAMILIES["lle"].get_max_dimensions(setting, *values.shape)
    ]
    family = FAMILIES["lle" if settings else "pca"]
    setting = settings[(len(settings) - 1) // 2] if settings else family.hyperparameters_type()
    data = EmbeddingData(values, np.full(len(rows), -1), subjects[sampled], seed)
    coordinates = family.fit(data, setting, 2).coordinates
    if coordinates.shape[1] < 2:
        return pd.DataFrame()
    coordinates = (coordinates - coordinates.mean(axis=0)) / coordinates.std(axis=0)
    is_flagged = pd.Index(cohort.ids[rows]).isin(cohort.flagged_rows["id"])
    return pd.DataFrame(
        {
            "features": feature_set,
            "method": family.name,
            "neighbors": getattr(setting, "neighbors", None),
            "id": cohort.ids[rows],
            "group": np.array(list(groups), dtype=object)[group_indices],
            "x": coordinates[:, 0],
            "y": coordinates[:, 1],
            "example": _select_examples(coordinates, group_indices, is_flagged),
        }
    )


def _select_examples(coordinates: FloatArray, groups: IntArray, is_flagged: BoolArray) -> BoolArray:
    """Mask, in each group, the unflagged row with the largest projection on the group's mean."""
    centroids = pd.DataFrame(coordinates).groupby(groups).transform("mean").to_numpy()
    projections = np.where(is_flagged, -np.inf, (coordinates * centroids).sum(axis=1))
    return np.isin(np.arange(len(coordinates)), pd.Series(projections).groupby(groups).idxmax())


def _build_profiles_table(cohort: Cohort, cohort_map: pd.DataFrame) -> pd.DataFrame:
    """Return the examples' raw feature values, and their z-scores among the mapped subjects."""
    if cohort_map.empty:
        return pd.DataFrame()
    columns = list(next(iter(cohort.feature_sets.values())))
    rows = pd.Index(cohort.ids).get_indexer(cohort_map["id"])
    values = cohort.table.iloc[rows][columns].select_dtypes("number").reset_index(drop=True)
    examples = cohort_map[cohort_map["example"]]
    adjusted, covariates = _adjust_for_head_size(cohort, values, rows)
    z_scores = ((adjusted - adjusted.mean()) / adjusted.std()).loc[examples.index]
    most_variable = z_scores.var().nlargest(MAX_PROFILE_FEATURES).index
    features = values.columns[values.columns.isin(most_variable)]
    return concat_tables(
        pd.DataFrame(
            {
                "id": example["id"],
                "group": example["group"],
                "feature": features,
                "value": values.loc[index, features].to_numpy(),
                "z": z_scores.loc[index, features].to_numpy(),
                "adjusted_for": covariates[features].to_numpy(),
            }
        )
        for index, example in examples.iterrows()
    )


def _adjust_for_head_size(
    cohort: Cohort, values: pd.DataFrame, rows: IntArray
) -> tuple[pd.DataFrame, pd.Series]:
    """Regress head size out of volumes and areas. Also return each column's covariate name."""
    regions = cohort.regions
    volumes = values[[n for n in values if n in regions and regions[n].measure != "thickness"]]
    covariates = pd.Series(None, values.columns, object)
    if cohort.head_size is not None:
        name, size = cohort.head_size, cohort.table[cohort.head_size].iloc[rows]
    elif volumes.shape[1] >= MIN_SIZE_FEATURES:
        name, size = "overall size", ((volumes - volumes.mean()) / volumes.std()).median(axis=1)
    else:
        return values, covariates
    size = (size - size.mean()).fillna(0).to_numpy()
    slopes = size @ (volumes - volumes.mean()).fillna(0).to_numpy() / (size @ size or np.inf)
    covariates[volumes.columns] = name
    adjusted = values.copy()
    adjusted[volumes.columns] = volumes - np.outer(size, slopes)
    return adjusted, covariates
