"""Checks of data quality: implausible scans, outliers and misaligned ids.

Implausible values are flagged and kept, so that the researcher decides.
"""

from collections.abc import Iterable, Mapping
from functools import cache
from itertools import accumulate, permutations

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from search.cohort.columns import BoolArray, FloatArray, TextArray, ValueArray, parse_text
from search.cohort.joined_table import JoinedTable
from search.cohort.joins.ids import count_distinct, find_text_columns, normalize_ids
from search.cohort.model import Region
from search.cohort.names.inference import InferredRole
from search.cohort.names.regions import OPTIONAL_STRUCTURES
from search.config.messages import StudyError, format_count, suggest_not_missing

_N_SAMPLED_IDS = 300
_MAX_ROBUST_Z = 5.0  # standard deviations, estimated from the interquartile range
_THICKNESS_RANGE = (0.5, 6.0)  # mm
_N_SAMPLED_ROWS = 1000
_MIN_CATEGORY_SIZE = 5
_MAX_LISTED_OUTLIERS = 12


def _is_extreme(values: FloatArray) -> BoolArray:
    """Return a mask of extreme values, on a log scale: healthy ventricles vary severalfold."""
    sample = values[:: max(1, len(values) // _N_SAMPLED_ROWS)]
    sample = np.sort(sample[~np.isnan(sample)])
    if len(sample) < 10:
        return np.zeros(len(values), bool)
    low, median, high = sample[[len(sample) // 4, len(sample) // 2, 3 * len(sample) // 4]]
    if low <= 0:  # already standardised or adjusted
        return np.abs(values - median) > _MAX_ROBUST_Z * (high - low) / 1.349
    factor = (high / low) ** (_MAX_ROBUST_Z / 1.349)
    return ((values > median * factor) | (values < median / factor)) & (factor > 1)


def flag_implausible_scans(
    values: Mapping[str, ValueArray], regions: Mapping[str, Region], head_size: FloatArray | None
) -> dict[str, BoolArray]:
    """Return a row mask, shape (n_rows,), for each reason to suspect a failed scan."""
    n_rows = len(next(iter(values.values())))
    names = [name for name, region in regions.items() if region.name not in OPTIONAL_STRUCTURES]
    n_extreme, n_missing, n_invalid = np.zeros((3, n_rows))
    for name in names:
        column = values[name]
        n_extreme += _is_extreme(column)
        missing = np.isnan(column)
        n_missing += missing * (missing.mean() < 0.2)
        if regions[name].measure == "thickness":
            invalid = (column < _THICKNESS_RANGE[0]) | (column > _THICKNESS_RANGE[1])
        else:
            invalid = column < 0
        n_invalid += invalid * (invalid.mean() < 0.2)  # many such values indicate another unit
    min_regions = max(2, 0.05 * len(names))
    reasons = {
        "many regions lie far from the cohort's": n_extreme >= min_regions,
        "many regions are missing": n_missing >= min_regions,
        "a negative volume, or a thickness outside 0.5 to 6 mm": n_invalid > 0,
    }
    if head_size is not None:
        reasons["the head size lies far from the cohort's"] = _is_extreme(head_size)
    return reasons


def flag_outlier_cells(
    table: JoinedTable, numbers: pd.DataFrame
) -> tuple[dict[str, BoolArray], list[str]]:
    """Return row masks by reason, and a notice, for outliers extreme enough to be unit errors."""
    if len(numbers) < 10 or numbers.empty:
        return {}, []
    matrix = numbers.to_numpy().T
    sample = np.sort(matrix[:, :: max(1, len(numbers) // _N_SAMPLED_ROWS)], axis=1)
    last = np.maximum(np.count_nonzero(~np.isnan(sample), axis=1) - 1, 0)
    decile = -(-last // 10)
    low, high = (sample[np.arange(len(sample)), index] for index in (decile, last - decile))
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        # A skewed feature must be extreme on a log scale too.
        factor = np.where(low > 0, (high / low) ** 2, 1)
        upper = np.maximum(high + 8 * (high - low), high * factor)
        lower = np.where(sample[:, 0] >= 0, low / np.maximum(factor**2, 5), low - 8 * (high - low))
    outliers = ((matrix > upper[:, None]) | (matrix < lower[:, None])) & (matrix != 0)
    # Many extreme values are a heavy tail, not unit errors.
    outliers &= ((low < high) & (outliers.sum(axis=1) <= max(3, len(numbers) // 50)))[:, None]
    columns, rows = np.nonzero(outliers)
    if len(rows) == 0:
        return {}, []
    distances = np.abs(matrix[columns, rows] - high[columns]) / (high - low)[columns]
    order = np.argsort(-distances, kind="stable")
    columns, rows, row_numbers = columns[order], rows[order], np.arange(len(numbers))
    flags: dict[str, BoolArray] = {}
    for column, row in zip(columns[:_MAX_LISTED_OUTLIERS], rows, strict=False):
        reason = f"an outlier ({numbers.columns[column]} is {matrix[column, row]:g})"
        flags[reason] = flags.get(reason, False) | (row_numbers == row)
    flags["a less extreme outlier"] = np.isin(row_numbers, rows[_MAX_LISTED_OUTLIERS:])
    most_extreme = table.columns[numbers.columns[columns[0]]][0]
    _, location = table.locate_cell(most_extreme, row_numbers == rows[0])
    more = f", as are {format_count(len(rows) - 1, 'other cell')}" if len(rows) > 1 else ""
    return flags, [
        f"{location} is an outlier{more}. Check its unit. Each fold bounds its influence."
    ]


def describe_suspected_categories(
    table: JoinedTable, names: Iterable[str], words: Iterable[str]
) -> list[str]:
    """Return notices about spellings of a missing value that are frequent enough to be a class."""
    return [
        f"{count:,} cells of {name!r} hold {word!r}, perhaps a category. "
        f"{suggest_not_missing(word)}"
        for name in names
        for word in words
        if (count := table.count_read_as_missing(name, word)) >= _MIN_CATEGORY_SIZE
    ]


def check_id_alignment(table: JoinedTable, ids: set[str], ignored: set[str]) -> None:
    """Reject id columns that identify different subjects, as when tables are pasted side by side.

    `ids` are the columns that the study or a join uses as ids.
    """
    get_role = table.get_inferred_role
    id_names = ids | set(table.find_by_role(InferredRole.SUBJECT, InferredRole.ID))
    unclassified = (None, InferredRole.ROW_NUMBER)
    code_names = {name for name in find_text_columns(table) if get_role(name) in unclassified}
    columns = []
    for name in sorted((id_names | code_names) - ignored)[:30]:
        for column in table.columns[name]:
            text = parse_text(table.get_text_cells(column))
            # Two categorical columns, such as genotypes, can legitimately share their values.
            min_distinct = 5 if name in id_names else max(10, len(text) / 20)
            if count_distinct(text) >= min_distinct and get_role(name) is not InferredRole.VISIT:
                columns.append((name, f"{column.header!r} of {column.table_name}", text))
    get_keys = cache(lambda index: _simplify_ids(columns[index][2]))
    for i, j in permutations(range(len(columns)), 2):
        (name, title, text), (other, other_title, other_text) = columns[i], columns[j]
        if id_names.isdisjoint((name, other)) or (text == other_text).all():
            continue
        keys, others = get_keys(i), get_keys(j)
        if not ((keys != "") & (others != "") & (keys != others)).any():
            continue
        both_subjects = get_role(name) is get_role(other) is InferredRole.SUBJECT
        rows = _find_mismatched_rows(keys, others, name == other or both_subjects)
        if both_subjects and len(rows) == 0:
            rows = _find_crossing_rows(keys, others)
        if len(rows):
            raise StudyError(
                f"Columns {title} and {other_title} name different people in {len(rows)} rows: "
                f"{text[rows[0]]!r} is beside {other_text[rows[0]]!r}. Tables may have been "
                "pasted side by side in different orders. Give them as separate `tables`, to be "
                "joined by id.",
                f"If {other!r} is meant to differ, list it under `exclude` (--exclude).",
            )


def _simplify_ids(text: TextArray) -> TextArray:
    keys = pa.array(normalize_ids(text), pa.string())
    for pattern, replacement in ((r"\.0$", ""), (r"[^\pL\pN]+", "_"), (r"(^|_)0+(\d)", r"\1\2")):
        keys = pc.replace_substring_regex(keys, pattern, replacement)
    return keys.to_numpy(zero_copy_only=False)


def _extract_sub_ids(key: str) -> set[str]:
    """Return the ids that `key` may contain: `oas1_7_aseg` contains `oas1_7`."""
    tokens = key.split("_")[:12]
    return {
        part
        for start in range(len(tokens))
        for part in accumulate(tokens[start:], lambda left, right: f"{left}_{right}")
    }


def _find_mismatched_rows(keys: TextArray, others: TextArray, same_kind: bool) -> np.ndarray:
    """Return the rows in which `others` contains one of `keys`, but not the row's own."""
    known = set(keys) - {""}
    rows = np.flatnonzero((keys != "") & (others != ""))

    def compare_ids(indices: np.ndarray) -> tuple[BoolArray, BoolArray]:
        contained = [_extract_sub_ids(other) for other in others[indices]]
        agree = np.array([key in ids for key, ids in zip(keys[indices], contained, strict=True)])
        return agree, ~agree & np.array([not known.isdisjoint(ids) for ids in contained])

    agree, conflict = compare_ids(rows[:: max(1, len(rows) // _N_SAMPLED_IDS)])
    if (agree | conflict).mean() < 0.5:
        return rows[:0]
    are_numbers = all(map(str.isdecimal, known))
    if are_numbers and _are_independent_counters(known, set(others[rows]), agree, same_kind):
        return rows[:0]
    differing = rows[keys[rows] != others[rows]]
    return differing[compare_ids(differing)[1]]


def _are_independent_counters(
    numbers: set[str], others: set[str], agree: BoolArray, same_kind: bool
) -> bool:
    """Return whether two id columns are unrelated, like scans and subjects numbered from 1."""
    short = max(map(len, numbers)) < 4 or "1" in numbers
    if not all(map(str.isdecimal, others)):
        return short and bool(agree.mean() < 0.5)
    if len(numbers & others) < 0.9 * max(len(numbers), len(others)):
        return True
    counters = "1" in numbers and not same_kind
    return counters and not (numbers == others and agree.mean() >= 0.5)


def _find_crossing_rows(keys: TextArray, others: TextArray) -> np.ndarray:
    """Return the conflicting rows if neither subject code's partition refines the other's."""
    rows = np.flatnonzero((keys != "") & (others != ""))
    left, right = (pd.Series(pd.factorize(text[rows])[0]) for text in (keys, others))
    splits_left = (right.groupby(left).transform("nunique") > 1).to_numpy()
    splits_right = (left.groupby(right).transform("nunique") > 1).to_numpy()
    return (
        rows[splits_left | splits_right] if splits_left.any() and splits_right.any() else rows[:0]
    )
