"""Read a model's input columns for new subjects, the way that the training study read its own."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from search.cohort import summary
from search.cohort.columns import BoolArray, mask_numeric_codes, normalize_text, split_scope
from search.cohort.dialects import may_need_decoding
from search.cohort.joined_table import (
    InvalidCellError,
    JoinedTable,
    describe_condition_failure,
    match_rows,
    may_contain_missing_codes,
)
from search.cohort.joins.assembly import assemble_tables
from search.cohort.joins.ids import count_distinct
from search.cohort.joins.rows import IdentifiedRows, identify_rows
from search.cohort.missing_codes import describe_codes, scan_columns
from search.cohort.model import Cohort, CorrectionConfig, ExclusionLog
from search.cohort.readers.files import expand_table_patterns
from search.cohort.readers.raw_table import RawTable
from search.cohort.readers.typed import get_frame_headers
from search.cohort.roles.features import read_category
from search.cohort.roles.rows import select_rows
from search.cohort.sources import build_table, decode_frame, read_sources
from search.cohort.targets import LABEL_HANDLERS, get_target_type
from search.cohort.validation.data_quality import check_id_alignment
from search.config.data import DataConfig, TableConfig
from search.config.messages import StudyError, omit_study_advice

_MAX_LISTED_VALUES = 6


@omit_study_advice()
def read_frame_columns(
    frame: pd.DataFrame,
    columns: Sequence[str],
    categories: Mapping[str, Sequence[str]],
    head_size: str | None,
    missing: tuple[str, ...],
) -> pd.DataFrame:
    """Return `columns` of `frame`, with its index, parsed as by `load_new_subjects`."""
    has_column_codes = any(split_scope(entry)[0] for entry in missing)
    if set(categories).isdisjoint(columns) and not has_column_codes:
        values = _read_without_parsing(frame, tuple(columns), head_size, missing)
        if values is not None:
            return values
    table = decode_frame(frame, missing)
    values = read_model_columns(table, find_model_columns(table, columns), categories, [head_size])
    values.index = frame.index
    return values


def find_model_columns(table: JoinedTable, columns: Sequence[str]) -> dict[str, str]:
    """Map each of a model's `columns` to its name in `table`; all must be present."""
    names = {column: name for column in columns if (name := table.column_index.find_column(column))}
    if absent := [column for column in columns if column not in names]:
        more = f" and {len(absent) - 12:,} more" if len(absent) > 12 else ""
        tables = " and ".join(table.row_indices)
        raise StudyError(
            f"The model needs columns that are missing from {tables}: "
            f"{', '.join(absent[:12])}{more}. Add them, or give the table that has them too."
        )
    return names


def read_model_columns(
    table: JoinedTable,
    names: Mapping[str, str],
    categories: Mapping[str, Sequence[str]],
    head_sizes: Collection[object],
) -> pd.DataFrame:
    """Return the columns under the model's names. A head size of 0 is a missing value."""
    numeric = [column for column in names if column not in categories]
    keep_zeros = _find_zero_keeping(names, numeric)
    matrix = table.read_matrix([names[column] for column in numeric], keep_zeros)
    for index, column in enumerate(numeric):
        if column in head_sizes:
            matrix[index, matrix[index] == 0] = np.nan
    numbers = pd.DataFrame(matrix.T, columns=pd.Index(numeric, dtype=object), copy=False)
    text = {
        column: read_category(table, name, categories[column])
        for column, name in names.items()
        if column in categories
    }
    if not text:
        return numbers
    text_frame = pd.DataFrame(text, dtype=object)
    return pd.concat([numbers, text_frame.mask(text_frame == "")], axis=1)


def _find_zero_keeping(names: Mapping[str, str], columns: Sequence[str]) -> set[str]:
    """Return the regions that the model has under a nonstandard name: it was fitted on their 0s."""
    return {names[column] for column in columns if names[column] != column}


class _ColumnPositions(NamedTuple):
    positions: list[int]  # negative, because the frame's index may precede its columns
    zero_is_missing: BoolArray
    names: pd.Index


def _read_without_parsing(
    frame: pd.DataFrame, columns: tuple[str, ...], head_size: str | None, missing: tuple[str, ...]
) -> pd.DataFrame | None:
    """Return the frame's floats directly, or None if parsing might reject or mask a value."""
    layout = _locate_columns(tuple(get_frame_headers(frame)), columns, head_size)
    if layout is None or min(layout.positions) < -frame.shape[1]:
        return None
    uses_all_columns = layout.positions == list(range(-frame.shape[1], 0))
    values = (frame if uses_all_columns else frame.iloc[:, layout.positions]).to_numpy()
    if values.dtype.kind != "f":
        return None
    values = mask_numeric_codes(values.astype(np.float64, copy=False), missing)
    minimum, maximum = (ufunc.reduce(values, axis=0, initial=1.0) for ufunc in (np.fmin, np.fmax))
    has_absent_regions = (minimum[layout.zero_is_missing] <= 0).any()
    if has_absent_regions or may_contain_missing_codes(minimum, maximum).any():
        return None
    return pd.DataFrame(values, frame.index, layout.names, copy=False)


@lru_cache(maxsize=8)
def _locate_columns(
    headers: tuple[str, ...], columns: tuple[str, ...], head_size: str | None
) -> _ColumnPositions | None:
    """Locate `columns` by header. Return None if cells matter too, as in FreeSurfer and ADNI."""
    normalized = [normalize_text(header).lstrip("# ") for header in headers]
    if not (headers and all(normalized)):
        return None
    # A one-row table whose cells are their own positions.
    cells = list(np.arange(-len(headers), 0.0)[:, None])
    table = build_table(RawTable("DataFrame", headers, cells), "the table", None, ())
    names = {column: name for column in columns if (name := table.column_index.find_column(column))}
    matches = [table.columns[name] for name in names.values()]
    if may_need_decoding(table) or list(map(len, matches)) != [1] * len(columns):
        return None
    keep_zeros = _find_zero_keeping(names, columns)
    zero_is_missing = [
        column == head_size or (first.zero_is_missing and names[column] not in keep_zeros)
        for column, (first,) in zip(columns, matches, strict=True)
    ]
    positions = [int(first.cells[0]) for (first,) in matches]
    return _ColumnPositions(positions, np.array(zero_is_missing), pd.Index(columns, dtype=object))


@omit_study_advice()
def load_new_subjects(
    data: DataConfig,
    tables: Sequence[Path | pd.DataFrame],
    columns: Sequence[str],
    categories: Mapping[str, Sequence[str]],
    kinship_columns: Sequence[str] = (),
    training_table: pd.DataFrame | None = None,
) -> Cohort:
    """Return a cohort whose `table` has exactly a model's `columns`.

    `data` is the training study's resolved section, and `categories` has the levels of each column
    that was text in training. Rows keep the order of the first table that holds a feature.
    `kinship_columns` and the columns of `data.where` are read if the tables have them.
    `training_table` lets an error say which values a column had in training.
    """
    log = ExclusionLog()
    new_tables = expand_table_patterns(list(map(TableConfig.model_validate, tables)))
    data = data.model_copy(update={"tables": _inherit_table_options(new_tables, data)})
    assembly = assemble_tables(data, log, columns)
    table = assembly.joined.table
    names = find_model_columns(table, columns)
    # A scan is scored even if the table of labels lacks it.
    source_names = set(map(table.get_table_name, names.values()))
    required = [source.name for source in assembly.sources if source.name in source_names]
    matched = table.is_matched(required)
    ignored = chain.from_iterable(
        map(table.column_index.match_columns, (data.label, *data.exclude))
    )
    check_id_alignment(table.take(matched), set(), {*ignored, *names.values()})
    rows, keys = identify_rows(assembly, data, matched, for_prediction=True)
    if keys.label is None:
        log.notices.append(f"No validation: the tables have no column {data.label!r}.")
    corrections = [CorrectionConfig.from_config(data, name) for name in ("", *data.features)]
    head_sizes = {correction.head_size for correction in corrections}
    confounds = (name for correction in corrections for name in correction.confounds)
    covariates = {data.site, *head_sizes, *confounds}
    features = [name for column, name in names.items() if column not in covariates]
    features = features or list(names.values())
    rows = select_rows(rows, assembly, data, keys, required, features, log, for_prediction=True)
    leading = next(name for name in required if name in map(table.get_table_name, features))
    rows = rows.take(np.argsort(rows.table.row_indices[leading], kind="stable"))
    target_type = get_target_type(data)
    handler = LABEL_HANDLERS[target_type]
    if keys.label:
        rows = replace(rows, labels=handler.read_labels(rows, keys.label))
    rows = _review_undeclared_codes(rows, keys.label, names, categories, log)

    try:
        values = read_model_columns(rows.table, names, categories, head_sizes)
    except InvalidCellError as error:
        name = table.column_index.find_column(error.header)
        column = next((column for column in names if names[column] == name), error.header)
        raise StudyError(
            f"{error.problem} In training, {column!r} was "
            f"{_describe_numbers(training_table, column)}. Recode those cells, or empty them."
        ) from None
    if len(values) > 1 and (empty := list(values.columns[values.isna().all()])):
        log.notices.append(
            f"{len(empty):,} of the model's columns are empty, such as {', '.join(empty[:5])}."
        )
    classes = handler.find_classes(rows.labels, data)
    codes = assembly.get_label_codes(data.label)
    classes |= {code: classes[name] for code, name in codes.items() if name in classes}
    failed_criteria, unchecked_criteria = _check_inclusion_criteria(rows.table, data)
    return Cohort(
        target_type=target_type,
        data=data,
        table=values,
        ids=rows.ids,
        subjects=rows.subjects,
        groups=rows.subjects,
        labels=rows.labels,
        classes=classes,
        feature_sets={},
        regions={name: region for name in columns if (region := table.get_region(names[name]))},
        site=data.site if data.site in names else None,
        head_size=str(data.head_size) if data.head_size in names else None,
        confounds=tuple(name for name in data.confounds if name in names),
        descriptive_columns=(),
        annual_change=pd.DataFrame(),
        sources=summary.build_source_table(assembly.sources, table, matched),
        excluded_rows=summary.build_excluded_rows(log),
        columns=summary.build_column_table(log, table, {}),
        flagged_rows=summary.build_flagged_rows(rows.ids, {}),
        notices=tuple(log.notices),
        synthetic=summary.is_synthetic(rows.table),
        has_ids=keys.has_ids,
        kinship_codes={
            column: read_category(rows.table, name)
            for column in kinship_columns
            if (name := table.column_index.find_column(column))
        },
        failed_criteria=failed_criteria,
        unchecked_criteria=unchecked_criteria,
    )


def _describe_numbers(training_table: pd.DataFrame | None, column: str) -> str:
    if training_table is None or column not in training_table:
        return "a number"
    distinct = np.unique(training_table[column].dropna())
    if len(distinct) > _MAX_LISTED_VALUES:
        return f"a number from {distinct[0]:g} to {distinct[-1]:g}"
    return " or ".join(f"{value:g}" for value in distinct)


def _check_inclusion_criteria(
    table: JoinedTable, data: DataConfig
) -> tuple[dict[str, BoolArray], dict[str, BoolArray]]:
    """Return `Cohort.failed_criteria` and `Cohort.unchecked_criteria`."""
    failed, unchecked = {}, {}
    for column, condition in data.where.items():
        if not (name := table.column_index.find_column(column)):
            unchecked[column] = np.ones(len(table), bool)
            continue
        is_unmet, is_blank = ~match_rows(table, {column: condition}), table.read_text(name) == ""
        failed[f"{column} is {describe_condition_failure(condition)}"] = is_unmet & ~is_blank
        unchecked[column] = is_unmet & is_blank
    return failed, unchecked


def _review_undeclared_codes(
    rows: IdentifiedRows,
    label: str | None,
    names: Mapping[str, str],
    categories: Collection[str],
    log: ExclusionLog,
) -> IdentifiedRows:
    """Report codes that training did not have, and return `rows` without those in the label.

    Features keep theirs, because a row's score must not depend on the other rows.
    """
    numeric = [name for column, name in names.items() if column not in categories]
    rows_per_subject = len(rows) / count_distinct(rows.subjects)
    scan = scan_columns(rows.table, [*numeric, *filter(None, [label])], rows_per_subject)
    if label and (codes := scan.certain.pop(label, None)):
        log.notices.append(f"Codes are not validated: {describe_codes(scan, {label: codes})}.")
        rows = replace(rows, labels=np.where(np.isin(scan.values[label], codes), "", rows.labels))
    if scan.certain:
        log.notices.append(
            "These values look like codes that training did not have, and are scored "
            f"as measurements: {describe_codes(scan, scan.certain)}. Empty those cells."
        )
    return rows


def _inherit_table_options(
    new_tables: Sequence[TableConfig], data: DataConfig
) -> tuple[TableConfig, ...]:
    """Return `new_tables`, each with the options of the training table that it resembles."""
    if all(table.model_dump(exclude_none=True).keys() <= {"path"} for table in data.tables):
        return tuple(new_tables)
    tables = []
    for index, table in enumerate(new_tables):
        name = table.path.name if table.path else None
        similar = [trained for trained in data.tables if trained.path and trained.path.name == name]
        similar += [trained for trained in data.tables if trained.id]
        if len(new_tables) == len(data.tables):
            similar.append(data.tables[index])
        # A table that is already joined keeps all its columns, without a prefix.
        is_joined = len(new_tables) == 1 and len(data.tables) > 1
        cleared = dict.fromkeys(("label", "columns", "prefix") if is_joined else ("label",))
        overrides = {"path": table.path, "frame": table.frame, **cleared}
        # The new file may use another decimal mark, so the training one is only a fallback.
        candidates = (
            trained.model_copy(update=overrides | {"decimal": mark})
            for trained in similar
            for mark in dict.fromkeys([None, trained.decimal])
        )
        tables.append(next((option for option in candidates if _is_readable(option, data)), table))
    return tuple(tables)


def _is_readable(table: TableConfig, data: DataConfig) -> bool:
    try:
        (source,) = read_sources(data.model_copy(update={"tables": (table,)}), ExclusionLog())
    except StudyError:
        return False
    required = (*(key.column for key in table.id or ()), *(table.columns or ()))
    return all(map(source.table.column_index.match_columns, required))
