"""Recognise the rows of a new table that belong to a model's training subjects or relatives."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from search.cohort import (
    Cohort,
    find_near_duplicates,
    find_near_duplicates_by_row,
    load_cohort,
    normalize_ids,
    strip_leading_zeros,
)
from search.cohort.joins.subjects import (
    find_pairs_sharing_code,
    has_kinship_code,
    merge_linked_groups,
)
from search.config.messages import StudyError
from search.config.study import Study
from search.planning.layout import FeatureLayout
from search.planning.plan import PlannedSearch
from search.storage.directory import Manifest
from search.storage.files import read_table
from search.storage.models import ModelCard
from trials.dataset import BoolArray, FloatArray, IntArray

# With fewer features, or with many equal rows, two subjects may have equal features by chance.
MIN_FEATURES, MIN_DISTINCT_SHARE = 3, 0.9
_FINGERPRINT_BYTES = 8


def build_training_subjects_table(search: PlannedSearch, cohort: Cohort) -> pd.DataFrame:
    """Return one search's rows of `enrolment.csv`, by which `predict` recognises its subjects."""
    values = search.problem.dataset.feature_data.features.values
    return pd.DataFrame(
        {
            "task": search.task.name,
            "features": search.features,
            "id": cohort.ids[search.rows],
            "subject": cohort.subjects[search.rows],
            "fingerprint": _compute_fingerprints(values),
        }
    )


def read_training_subjects(directory: Path, manifest: Manifest, card: ModelCard) -> pd.DataFrame:
    """Return the model's rows of `enrolment.csv`. Raise StudyError if the file is incomplete."""
    path = directory / "enrolment.csv"
    table = read_table(path).reindex(columns=["task", "features", "id", "subject", "fingerprint"])
    table = table.dropna().drop_duplicates(["task", "features", "id"])
    table = table[table["fingerprint"].astype(str).str.len() == 2 * _FINGERPRINT_BYTES]
    expected_counts = {
        (search.task, search.features): search.n_rows for search in manifest.searches
    }
    if table.groupby(["task", "features"]).size().to_dict() != expected_counts:
        raise StudyError(
            f"{path} is damaged: it does not list every training row, so training subjects could "
            "be validated as new ones. Run its study again to repair it."
        )
    return table[(table["task"] == card.task) & (table["features"] == card.features)]


def load_training_cohort(
    study: Study, layout: FeatureLayout, training_subjects: pd.DataFrame
) -> Cohort | None:
    """Return the study's cohort, or None if its tables lack a training row or a model's column."""
    try:
        cohort = load_cohort(study.data, study.tasks, study.positive)
    except StudyError:
        return None
    has_rows = training_subjects["id"].isin(cohort.ids).all()
    return cohort if has_rows and set(layout.columns) <= set(cohort.table) else None


def can_identify_by_features(training_subjects: pd.DataFrame, n_features: int) -> bool:
    """Return whether equal features are evidence of the same subject."""
    distinct_share = training_subjects["fingerprint"].nunique() / len(training_subjects)
    return n_features >= MIN_FEATURES and distinct_share >= MIN_DISTINCT_SHARE


@dataclass(frozen=True, eq=False)
class TrainingOverlap:
    """How each new row relates to training. The three masks are disjoint."""

    in_training: BoolArray  # decided from that row alone
    is_suspected: BoolArray  # only the table's other rows show that its subject was in training
    is_relative: BoolArray
    training_ids: np.ndarray  # the id of the same scan in training, or ""


def find_training_overlap(
    training_subjects: pd.DataFrame,
    training: Cohort | None,
    cohort: Cohort,
    layout: FeatureLayout,
    match_ids: bool,
) -> TrainingOverlap:
    """Match rows by id, subject id, equal or nearly equal features, and kinship code."""
    features = layout.extract_features(cohort.table).features.values
    fingerprints = pd.Series(_compute_fingerprints(features))
    is_near, is_suspected, is_relative, in_training = np.zeros((4, len(features)), bool)
    if training is not None:
        rows = pd.Index(training.ids).get_indexer(training_subjects["id"])
        reference = layout.extract_features(training.table).features.values[rows]
        is_near = find_near_duplicates_by_row(reference, features)

    training_ids = pd.Series(np.nan, fingerprints.index, object)
    if match_ids:
        keys, known_keys = _build_id_index(cohort.ids), _build_id_index(training_subjects["id"])
        in_training |= keys.isin(known_keys)
        in_training |= _build_id_index(cohort.subjects).isin(
            _build_id_index(training_subjects["subject"])
        )
        # An id alone may name a later scan, or a subject of another cohort.
        is_same_scan = is_near | fingerprints.isin(training_subjects["fingerprint"])
        ids_by_key = dict(zip(known_keys, training_subjects["id"], strict=True))
        training_ids = pd.Series(keys.map(ids_by_key), dtype=object).where(is_same_scan)
    if can_identify_by_features(training_subjects, features.shape[1]):
        ids_by_fingerprint = dict(training_subjects[["fingerprint", "id"]].to_numpy())
        training_ids = training_ids.where(
            training_ids.notna(), fingerprints.map(ids_by_fingerprint)
        )
    is_known = in_training | training_ids.notna().to_numpy()
    in_training = is_known | is_near

    if training is not None:
        # The joint test is more sensitive. Known rows would lower its threshold for the others.
        is_suspected[~is_known] = find_near_duplicates(reference, features[~is_known])
    is_trained = pd.Index(cohort.subjects).isin(cohort.subjects[in_training | is_suspected])
    if training is not None:
        is_relative = _find_relatives(training, rows, cohort, is_trained)
    return TrainingOverlap(
        in_training, is_trained & ~in_training, is_relative, training_ids.fillna("").to_numpy()
    )


def _find_relatives(
    training: Cohort, training_rows: IntArray, cohort: Cohort, is_trained: BoolArray
) -> BoolArray:
    """Return a mask of the other rows that one cohort of both would group with a trained row."""
    groups = np.concatenate(["training " + training.groups, "new " + cohort.subjects])
    for column, new_codes in cohort.kinship_codes.items():
        training_codes = training.kinship_codes[column]
        codes = _build_id_index([*training_codes, *new_codes]).to_numpy(object)
        is_code = np.concatenate([has_kinship_code(training_codes), has_kinship_code(new_codes)])
        groups = merge_linked_groups(groups, find_pairs_sharing_code(codes, is_code))
    new_groups = groups[len(training.groups) :]
    return (
        pd.Index(new_groups).isin([*groups[training_rows], *new_groups[is_trained]]) & ~is_trained
    )


def read_held_out_outputs(
    directory: Path, card: ModelCard, training_ids: np.ndarray, labels: np.ndarray
) -> pd.DataFrame:
    """Return the nested row of predictions.csv for each id; NaN if it is absent or relabelled."""
    table = read_table(directory / "predictions.csv")
    keys = [card.task, card.features, card.method, "nested"]
    is_nested = (table[["task", "features", "method", "evaluation"]] == keys).all(axis=1)
    rows = table[is_nested].set_index("id").reindex(training_ids).reset_index(drop=True)
    return rows[np.isclose(rows["label"].astype(float), labels)].reindex(rows.index)


def _build_id_index(ids: Iterable[str]) -> pd.Index:
    # A spreadsheet may have removed the leading zeros of either table.
    return pd.Index([strip_leading_zeros(key) for key in normalize_ids(ids)])


def _compute_fingerprints(values: FloatArray) -> list[str]:
    # Single precision, so that a value that a spreadsheet rounded to 15 digits still matches.
    rounded = np.nan_to_num(values.astype(np.float32) + 0, nan=np.inf)
    return [
        hashlib.blake2b(row.tobytes(), digest_size=_FINGERPRINT_BYTES).hexdigest()
        for row in rounded
    ]
