"""The tables of a finished study directory: its results and its external validations."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path

import pandas as pd

from search.config.messages import StudyError
from search.config.study import Study
from search.storage.directory import Manifest
from search.storage.files import read_table, write_table
from search.storage.migrations.format_1 import upgrade_tables
from search.storage.models import ARRAYS_FILE, TARGET_FORMATS
from search.storage.transaction import Transaction, open_transaction
from trials.dataset import FloatArray, IntArray
from trials.inference.metrics import iter_roc_curves

STUDY_FILE, VALIDATIONS_DIRECTORY = "study.yaml", "validations"
_METRICS_FILE, _ROC_FILE = "metrics.csv", "roc.csv"
# A stored ROC curve has no thresholds, because they are subjects' scores.
ROC_COLUMNS = ("class", "false_positive_rate", "true_positive_rate")


@dataclass(frozen=True, repr=False, eq=False)
class Results:
    """A finished study, as `run` and `load_results` return it.

    Each DataFrame attribute is the CSV file of the same name; docs/results.md gives the columns.
    A table that does not apply to the study is empty, and has no file.

    Attributes
    ----------
    folder : pathlib.Path
        The study directory.
    manifest : Manifest
        The searches, package versions, digests and notices.
    study : Study
        The study that was run, with every option resolved.
    results : pandas.DataFrame
        The metrics of each task, feature set, method and evaluation.
    predictions : pandas.DataFrame
        The held-out score and prediction of each row.

    Examples
    --------
    >>> study = load_results("demo")  # doctest: +SKIP
    >>> study.results.query("method == 'ensemble' and evaluation == 'nested'")  # doctest: +SKIP
    """

    folder: Path
    manifest: Manifest
    study: Study
    results: pd.DataFrame
    predictions: pd.DataFrame
    candidates: pd.DataFrame
    winners: pd.DataFrame
    repeats: pd.DataFrame
    comparisons: pd.DataFrame
    classes: pd.DataFrame
    weights: pd.DataFrame
    calibration: pd.DataFrame
    predictive_values: pd.DataFrame
    net_benefit: pd.DataFrame
    subgroups: pd.DataFrame
    confounds: pd.DataFrame
    misclassified: pd.DataFrame
    dimensions: pd.DataFrame
    learning_curve: pd.DataFrame
    permutations: pd.DataFrame
    importance: pd.DataFrame
    metric_weights: pd.DataFrame
    groups: pd.DataFrame
    group_tests: pd.DataFrame
    cohort_map: pd.DataFrame
    profiles: pd.DataFrame
    regions: pd.DataFrame
    enrolment: pd.DataFrame
    flow: pd.DataFrame
    missing: pd.DataFrame
    procedures: pd.DataFrame
    sources: pd.DataFrame
    excluded_rows: pd.DataFrame
    excluded_columns: pd.DataFrame
    flagged_rows: pd.DataFrame
    trials: pd.DataFrame

    def __repr__(self) -> str:
        return f"Results({str(self.folder)!r}, tables: {', '.join(get_table_names())})"


def get_table_names() -> list[str]:
    """Return the names of the DataFrame attributes of `Results`."""
    return [field.name for field in fields(Results) if field.type is pd.DataFrame]


def stage_tables(transaction: Transaction, tables: Mapping[str, pd.DataFrame]) -> tuple[str, ...]:
    """Stage each table as `NAME.csv`, and return the names. An empty table's file is deleted."""
    for name in get_table_names():
        # `trials` has only hosts and timings that differ when a unit is recomputed.
        path = transaction.stage(f"{name}.csv", derived=name == "trials")
        if len(tables[name]):
            write_table(path, tables[name])
    return tuple(name for name in get_table_names() if len(tables[name]))


def read_finished_study(directory: Path) -> tuple[Manifest, Study]:
    """Return the manifest and the study of `directory`. Raise StudyError if it is unfinished."""
    manifest = Manifest.read(directory)
    if not manifest.finished:
        raise StudyError(
            f"The study in {directory} is not finished. Finish it with: "
            f"neurofold run {directory / STUDY_FILE}"
        )
    return manifest, manifest.resolve_study(directory)


def load_results(folder: str | Path) -> Results:
    """Read a finished study directory of this or any earlier release. No code in it is run.

    Parameters
    ----------
    folder : str or pathlib.Path
        The study directory, or one of its `earlier/N` directories.

    Returns
    -------
    Results
        The manifest, the study, and each table as a DataFrame.

    Examples
    --------
    >>> load_results("demo").predictions[["id", "label", "score"]]  # doctest: +SKIP
    """
    directory = Path(folder)
    manifest, study = read_finished_study(directory)
    tables = {name: pd.DataFrame() for name in get_table_names()}
    for name in tables:
        path = directory / f"{name}.csv"
        # A file that the manifest does not list is the user's.
        if path.exists() and (manifest.tables is None or name in manifest.tables):
            tables[name] = read_table(path)
    dtypes = TARGET_FORMATS[manifest.target_type].prediction_dtypes
    tables["predictions"] = tables["predictions"].astype(dtypes)
    return Results(directory, manifest, study, **upgrade_tables(tables, manifest, study))


def find_frequently_evaluated(candidates: pd.DataFrame) -> pd.Series:
    """Return a mask of candidates evaluated in at least half as many folds as any in their family.

    The maximum of many means, each over a few folds, is mostly noise. Format 1 had no screening.
    """
    n_skipped = candidates.get("screened_out_folds", 0 * candidates["wins"])
    n_evaluated = candidates["wins"].sum() - n_skipped
    return 2 * n_evaluated >= n_evaluated.groupby(candidates["embedding"]).transform("max")


def compute_roc_rows(
    classes: Sequence[str], labels: IntArray, scores: FloatArray
) -> list[tuple[str, float, float]]:
    """Return the points of the ROC curves as `ROC_COLUMNS`. `labels` are indices into `classes`."""
    return [
        (classes[label], *rates)
        for label, false_rates, true_rates in iter_roc_curves(labels, scores)
        for rates in zip(false_rates.tolist(), true_rates.tolist(), strict=True)
    ]


@dataclass(frozen=True, eq=False)
class StoredValidation:
    """An external validation, stored under `validations/KEY`. It identifies no subject.

    docs/prediction.md gives the columns. `variable` is `all`, or `site` with the site as `level`.
    """

    key: str
    metrics: pd.DataFrame  # the first row covers all subjects
    roc: pd.DataFrame


def write_validation(directory: Path, manifest: Manifest, validation: StoredValidation) -> Path:
    """Store `validation` with the digest of its model, and return its directory."""
    task, features = validation.metrics.iloc[0][["task", "features"]]
    model_digest = _compute_model_digests(directory, manifest)[task, features]
    name = f"{VALIDATIONS_DIRECTORY}/{validation.key}"
    with open_transaction(directory) as transaction:
        write_table(transaction.stage(f"{name}/{_ROC_FILE}"), validation.roc)
        # Staged last, because `read_validations` lists validations by this file.
        metrics = validation.metrics.assign(model=model_digest)
        write_table(transaction.stage(f"{name}/{_METRICS_FILE}"), metrics)
    return directory / name


def read_validations(directory: Path, manifest: Manifest) -> list[StoredValidation]:
    """Return the validations of the current models, omitting those of replaced models."""
    paths = sorted((directory / VALIDATIONS_DIRECTORY).glob(f"*/{_METRICS_FILE}"))
    model_digests = _compute_model_digests(directory, manifest) if paths else {}
    validations = []
    for path in paths:
        metrics = read_table(path)
        identifiers = metrics.reindex(columns=["task", "features", "model"])
        if metrics.empty or identifiers.isna().any(axis=None):
            raise StudyError(f"{path} is damaged. Delete its directory, and validate again.")
        task, features, model_digest = identifiers.iloc[0]
        if model_digests.get((task, features)) == model_digest:
            metrics, roc = metrics.drop(columns="model"), read_table(path.with_name(_ROC_FILE))
            validations.append(StoredValidation(path.parent.name, metrics, roc))
    return validations


def _compute_model_digests(directory: Path, manifest: Manifest) -> dict[tuple[str, str], str]:
    digests = {}
    for search in manifest.searches:
        if (path := directory / search.model / ARRAYS_FILE).is_file():
            digest = hashlib.sha256(path.read_bytes()).hexdigest()[:16]
            digests[search.task, search.features] = f"sha256:{digest}"
    return digests
