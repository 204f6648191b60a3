"""Write a study directory: the plan before the search, and tables and final models after it."""

import platform
import shutil
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pandas as pd
import scipy.linalg  # noqa: F401  (threadpool_limits only affects a BLAS that is already loaded)
from threadpoolctl import threadpool_limits

from search.analysis import TARGET_ANALYSES, description, inspection, performance
from search.analysis.base import METHOD_KEYS
from search.analysis.comparisons import build_comparisons_table
from search.analysis.model_parts import fit_model_parts
from search.analysis.search_results import SearchResults, concat_tables
from search.cohort import copy_tables
from search.config.study import dump_study, map_table_paths
from search.planning.digests import find_requirements, get_numerics_version
from search.planning.grids import describe_candidate
from search.planning.plan import PlannedSearch, StudyPlan
from search.prediction.training import build_training_subjects_table
from search.storage.directory import Manifest, SearchRecord, UnitStore, describe_revision
from search.storage.files import slugify, write_file
from search.storage.models import (
    ARRAYS_FILE,
    CARD_FILE,
    COEFFICIENTS_FILE,
    FinalModel,
    FittedModel,
    ModelCard,
)
from search.storage.results import STUDY_FILE, Results, load_results, stage_tables
from search.storage.revisions import archive_results, find_replaced_models, is_same_computation
from search.storage.serialization import read_arrays
from search.storage.transaction import Transaction, open_transaction
from search.wording.procedures import build_procedures_table
from trials.model_selection.selection import ENSEMBLE

PACKAGES = ("neurofold", "numpy", "scipy", "numba", "scikit-learn", "pandas", "ray", "mlflow")
TABLES_DIRECTORY, MODELS_DIRECTORY = "tables", "models"


def write_plan(plan: StudyPlan, directory: Path) -> None:
    """Write the manifest, the study file and copies of the tables, so `directory` is portable."""
    manifest = _build_manifest(plan)
    with open_transaction(directory) as transaction:
        previous = Manifest.read_if_valid(directory)
        if previous and is_same_computation(previous, manifest, plan.study):
            kept_fields = ("revisions", "finished", "notices", "tables")
            updates = {name: getattr(previous, name) for name in kept_fields}
        else:
            updates = {"revisions": archive_results(transaction, previous, plan.study)}
        staged_tables = transaction.stage(TABLES_DIRECTORY)
        data = copy_tables(plan.study.data, directory / TABLES_DIRECTORY, staged_tables)
        study = plan.study.model_copy(update={"data": data})
        study = map_table_paths(study, lambda path: path.relative_to(directory))
        write_file(transaction.stage(STUDY_FILE, derived=True), dump_study(study))
        updates["study"] = study.model_dump(mode="json", exclude_none=True)
        manifest.model_copy(update=updates).stage(transaction)


def write_results(
    plan: StudyPlan, search_results: Sequence[SearchResults], store: UnitStore, directory: Path
) -> Results:
    """Write all tables and final models, mark the study as finished, and return its results."""
    nested = [results for results in search_results if not results.search.paper]
    model_notices: list[str] = []
    # As in trials, rounding errors must not depend on the thread count.
    with threadpool_limits(1), open_transaction(directory) as transaction:
        manifest = Manifest.read(directory)
        table_names = stage_tables(transaction, _build_tables(plan, search_results, store))
        _delete_previous_models(transaction, manifest)
        for results in nested:
            name = _get_model_directory(results.search_index, results.search)
            staged_model = transaction.stage(name)
            model_notices += fit_final_model(plan, results).write(staged_model)
            if manifest.finished and transaction.is_unmodified(f"{name}/{ARRAYS_FILE}"):
                _reuse_equal_arrays(directory / name / ARRAYS_FILE, staged_model / ARRAYS_FILE)
        notices = (
            *map(describe_revision, manifest.revisions),
            *plan.notices,
            *(notice for results in nested for notice in results.notices),
            *dict.fromkeys(model_notices),
        )
        updates = {"finished": True, "notices": notices, "tables": table_names}
        manifest.model_copy(update=updates).stage(transaction)
    return load_results(directory)


def _reuse_equal_arrays(stored_path: Path, staged_path: Path) -> None:
    """Stage the stored file if it differs only in how custom estimators were serialized.

    skops writes timestamps and object addresses. New bytes would make an unchanged model count as
    replaced, and hide its validations. The estimators' probe outputs are compared instead.
    """
    stored, staged = read_arrays(stored_path), read_arrays(staged_path)
    if stored.keys() == staged.keys() and all(
        np.array_equal(array, staged[key], equal_nan=array.dtype.kind == "f")
        for key, array in stored.items()
        if not key.endswith(".content")
    ):
        shutil.copyfile(stored_path, staged_path)


def _delete_previous_models(transaction: Transaction, manifest: Manifest) -> None:
    """Delete the files of previous models, except those that `transaction` writes again."""
    directory = transaction.directory
    model_directories = find_replaced_models(directory, manifest)
    model_directories |= {directory / search.model for search in manifest.searches}
    for file_name in (CARD_FILE, ARRAYS_FILE, COEFFICIENTS_FILE):
        for path in directory.glob(f"{MODELS_DIRECTORY}/*/{file_name}"):
            name = path.relative_to(directory).as_posix()
            if path.parent in model_directories or transaction.is_unmodified(name):
                transaction.delete(name)


def fit_final_model(plan: StudyPlan, results: SearchResults) -> FinalModel:
    """Return the model that `evaluation.model` selects on all subjects."""
    (split,) = results.search.get_split_indices("final")
    # A combined set is evaluated only as an ensemble, so no other model has a known performance.
    method = ENSEMBLE if results.search.parts else plan.study.evaluation.model
    return fit_split_model(plan, results, method, split)


def fit_split_model(plan: StudyPlan, results: SearchResults, method: str, split: int) -> FinalModel:
    """Return the model that `method` selects on the training rows of `split`, fitted to them."""
    search, metric = results.search, results.target.metric
    (selection,) = results.select_candidates([method], split)
    calibration = results.fit_calibration(method)
    parts, layouts, top_candidate, is_empty = fit_model_parts(results, method, split, calibration)
    if is_empty:
        train = results.problem.splits[split].train
        calibration = results.target.take(train).fit_null_calibration()

    tables = plan.study.data.tables
    low, high = results.analysis.compute_bounds(
        results.get_held_out(method, "nested"), metric, results.get_estimates(method)[metric]
    )
    shares = {name: part.share for name, part in selection.components.items() if part.share}
    card = ModelCard(
        task=search.task.name,
        features=search.features,
        target_type=results.target.target_type,
        classes=search.task.classes,
        method=method,
        weights=shares or {next(iter(layouts), top_candidate.family): 1.0},
        family=top_candidate.family,
        classifier=top_candidate.learner.name,
        settings=describe_candidate(top_candidate),
        metric=metric,
        nested=results.get_pooled_metrics(method)[metric],
        nested_low=low,
        nested_high=high,
        synthetic=plan.cohort.synthetic,
        layout=search.layout.combine_parts(layouts) if layouts else search.layout,
        missing=plan.study.data.missing,
        prefix=tables[0].prefix if len(tables) == 1 else None,
        **results.analysis.describe_model(results.problem.splits[split], selection, is_empty),
    )
    return FinalModel(card, FittedModel(parts, selection.offset, calibration, selection.link))


def _build_tables(
    plan: StudyPlan, search_results: Sequence[SearchResults], store: UnitStore
) -> dict[str, pd.DataFrame]:
    cohort = plan.cohort
    # Tables of other target types are empty.
    parts: defaultdict[str, list[pd.DataFrame]] = defaultdict(
        list, {name: [] for analysis in TARGET_ANALYSES.values() for name in analysis.table_names}
    )
    for results in search_results:
        for name, table in _build_search_tables(plan, results, store).items():
            parts[name].append(table)
    tables = {name: concat_tables(search_tables) for name, search_tables in parts.items()}
    comparisons = build_comparisons_table(search_results, plan.study.evaluation)
    columns = TARGET_ANALYSES[plan.target_type].result_columns
    table = performance.complete_results_table(tables["results"], comparisons, columns)
    table = table.merge(tables.pop("nested_columns"), "left", [*METHOD_KEYS, "evaluation"])
    regions = ({"feature": name} | asdict(region) for name, region in cohort.regions.items())
    return tables | {
        "results": table,
        "comparisons": comparisons,
        "confounds": description.build_confounds_table(plan),
        "flow": description.build_flow_table(plan),
        "missing": description.build_missing_table(plan),
        **description.describe_cohort(plan),
        "procedures": build_procedures_table(plan),
        "regions": pd.DataFrame(regions).rename(columns={"name": "region"}),
        "sources": cohort.sources,
        "excluded_rows": cohort.excluded_rows,
        "excluded_columns": cohort.excluded_columns,
        "flagged_rows": cohort.flagged_rows,
        "trials": store.build_trials_table(),
    }


def _build_search_tables(
    plan: StudyPlan, results: SearchResults, store: UnitStore
) -> dict[str, pd.DataFrame]:
    """Return one search's rows of each table, and the `nested_columns` to join to `results`."""
    cohort = plan.cohort
    permutations = performance.build_permutations_table(results)
    predictions = performance.build_predictions_table(results, cohort)
    tables = {
        "results": performance.build_results_table(results, cohort, permutations),
        "predictions": predictions,
        "repeats": performance.build_repeats_table(results),
        "permutations": permutations,
    }
    if results.search.paper:
        return tables
    by_method = predictions[predictions["evaluation"] == "nested"].groupby("method", sort=False)
    nested_columns = [
        {"method": method, "evaluation": "nested"}
        | results.analysis.compute_nested_columns(method, rows)
        for method, rows in by_method
    ]
    ensemble = predictions[predictions["method"] == ENSEMBLE]
    tables |= results.analysis.build_tables(plan, ensemble) | {
        "nested_columns": results.build_table(nested_columns),
        "subgroups": performance.build_subgroups_table(results, ensemble, cohort),
        "weights": inspection.build_weights_table(results),
        "learning_curve": inspection.build_learning_curve_table(results),
        "enrolment": build_training_subjects_table(results.search, cohort),
    }
    if results.search.parts:
        return tables
    return tables | {
        "candidates": inspection.build_candidates_table(results),
        "winners": inspection.build_winners_table(results),
        "dimensions": inspection.build_dimensions_table(results),
        "importance": inspection.build_importance_table(results, store.results),
        "metric_weights": inspection.build_metric_weights_table(results, store.results),
    }


def _build_manifest(plan: StudyPlan) -> Manifest:
    versions = {"python": platform.python_version()} | {name: version(name) for name in PACKAGES}
    estimators = [list(step.estimators.values()) for step in plan.custom_steps]
    versions |= dict(pin.split("==") for pin in sorted(find_requirements(estimators)))
    return Manifest(
        name=plan.name,
        identity=plan.identity,
        data_hash=plan.data_hash,
        study={},
        versions=versions,
        numerics=get_numerics_version(),
        synthetic=plan.cohort.synthetic,
        has_ids=plan.cohort.has_ids,
        input_headers=plan.cohort.input_headers,
        searches=tuple(
            _build_search_record(index, search)
            for index, search in enumerate(plan.searches)
            if not search.paper
        ),
        notices=plan.notices,
    )


def _build_search_record(index: int, search: PlannedSearch) -> SearchRecord:
    return SearchRecord(
        task=search.task.name,
        features=search.features,
        target_type=search.task.target.target_type,
        classes=search.task.classes,
        subjects_by_class=search.subjects_by_class,
        n_rows=len(search.rows),
        n_features=len(search.layout.features),
        n_candidates=search.n_searched,
        outer=search.outer,
        inner=search.inner,
        model=_get_model_directory(index, search),
        site=search.site,
        parts=tuple(part.features for part in search.parts),
    )


def _get_model_directory(index: int, search: PlannedSearch) -> str:
    return f"{MODELS_DIRECTORY}/{index + 1}-{slugify(search.task.name)}-{slugify(search.features)}"
