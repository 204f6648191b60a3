"""Plan the inner search alone, from the arrays and parameters of a scikit-learn estimator."""

import warnings
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import infer_dtype, is_any_real_numeric_dtype
from pydantic import ValidationError
from sklearn.utils import check_random_state, column_or_1d

from search.cohort.joins.subjects import merge_linked_groups
from search.cohort.validation.duplicates import find_duplicate_subjects
from search.config.messages import StudyError
from search.config.space import SpaceConfig
from search.config.study import EvaluationConfig, format_validation_error
from search.planning.grids import (
    check_candidate_count,
    complete_space,
    list_blocks,
    list_embeddings,
    resolve_space,
)
from search.planning.layout import FeatureLayout, hash_subjects
from search.planning.splits import resolve_scheme
from trials.dataset import Dataset, FloatArray, IntArray
from trials.model_selection.splits import Split
from trials.problem import EvaluationProtocol, SearchProblem

MIN_SUBJECTS = 3


def build_inner_problem(
    dataset: Dataset,
    layout: FeatureLayout,
    space: SpaceConfig | dict[str, Any] | None,
    inner: str | int,
    model: str,
    random_state: int | np.random.RandomState | None,
) -> SearchProblem:
    """Validate the estimator's parameters, and return a problem with one split of all rows."""
    try:
        config = SpaceConfig.model_validate({} if space is None else space)
    except ValidationError as error:
        raise StudyError(format_validation_error(error, "space")) from None
    try:
        folds = int(inner) if isinstance(inner, Integral) else inner
        evaluation = EvaluationConfig.model_validate({"inner": folds, "model": model})
    except ValidationError as error:
        raise StudyError(format_validation_error(error)) from None
    if isinstance(random_state, int | np.integer):
        seed = int(random_state)
    else:
        seed = int(check_random_state(random_state).randint(2**31))
    n_rows, target_type = len(dataset.strata), dataset.target.target_type
    config = resolve_space(complete_space(config, target_type), n_rows, seed, "space", target_type)

    grids, learners = config.embeddings or {}, config.classifiers or {}
    check_candidate_count(grids, learners)
    embeddings, dropped = list_embeddings(grids, n_rows, layout.n_encoded_features)
    size = f"n_samples={n_rows} and n_features={layout.n_encoded_features}"
    cause = f"{size} are too few for {'; '.join(dropped)}"
    if not embeddings:
        raise StudyError(f"No candidate is possible: {cause}.")
    if dropped and space is not None:
        warnings.warn(f"Some candidates are dropped: {cause}.", stacklevel=3)
    blocks = list_blocks(embeddings, learners, target_type, bool(config.screen))

    scheme = resolve_scheme(evaluation.inner, dataset)
    protocol = EvaluationProtocol(scheme if isinstance(scheme, int) else None, seed=seed)
    final_split = Split("final", 1, np.arange(n_rows), np.arange(0))
    return SearchProblem(dataset, (final_split,), blocks, protocol)


def find_text_columns(table: pd.DataFrame) -> list[int]:
    """Return the indices of the categorical columns. A column of mixed types is an error."""
    indices = [i for i, dtype in enumerate(table.dtypes) if not is_any_real_numeric_dtype(dtype)]
    for index in indices:
        inferred_type = infer_dtype(table.iloc[:, index])
        if inferred_type not in ("string", "categorical", "boolean", "empty"):
            raise StudyError(
                f"Column {table.columns[index]!r} has {inferred_type} values. Make it all "
                "numbers or all text, with NaN for a missing value."
            )
    return indices


def identify_subjects(groups: Any, features: FloatArray) -> IntArray:
    """Return each row's subject hash, from `groups` or, if that is None, from its `features`."""
    names = _link_duplicate_rows(features) if groups is None else column_or_1d(groups)
    if n_missing := pd.isna(names).sum():
        raise StudyError(
            f"`groups` has {n_missing} missing values; expected one subject id per row."
        )
    subjects = hash_subjects(map(str, names))
    if (n_subjects := len(np.unique(subjects))) < MIN_SUBJECTS:
        raise StudyError(
            f"The search needs {MIN_SUBJECTS} subjects, and got {n_subjects} "
            f"(n_samples={len(features)})."
        )
    return subjects


def _link_duplicate_rows(features: FloatArray) -> np.ndarray:
    """Return the row numbers of a table without ids, with one number for each set of duplicates."""
    numbers = np.arange(1, len(features) + 1).astype(str).astype(object)
    table = pd.DataFrame(features).rename(columns=str)
    pairs = find_duplicate_subjects(numbers, numbers, table, list(table.columns)).pairs
    return merge_linked_groups(numbers, pairs)
