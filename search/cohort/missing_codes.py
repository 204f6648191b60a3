"""Infer the missing-value codes of the columns in use, and reject doubtful values."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice

import numpy as np

from search.cohort.columns import (
    MISSING_SPELLINGS,
    BoolArray,
    FloatArray,
    is_number,
    match_values,
    split_scope,
)
from search.cohort.joined_table import JoinedTable, match_rows
from search.cohort.joins.ids import count_distinct
from search.cohort.joins.rows import IdentifiedRows
from search.cohort.model import ExclusionLog
from search.cohort.names.inference import InferredRole, is_age, is_described_by_default
from search.cohort.validation.separation import (
    Verdict,
    find_codes,
    find_second_unit,
    format_code,
    screen_columns,
)
from search.config.data import DataConfig
from search.config.messages import StudyError, Suggestion, format_count, format_flag, format_list

_FALSE_ALARM_RATE = 1e-3  # per table
_MAX_COMPARED_COLUMNS = 2000
_CELLS_PER_BATCH = 500_000
_MIN_ROWS_TO_CACHE = 10_000  # shorter columns are faster to parse again, in batches

type CodesByColumn = Mapping[str, Sequence[float]]


@dataclass
class ColumnScan:
    """The result of `scan_columns`. Every mapping is by column name."""

    certain: dict[str, list[float]] = field(default_factory=dict)
    possible: dict[str, list[float]] = field(default_factory=dict)
    values: dict[str, FloatArray] = field(default_factory=dict)  # only of the inspected columns
    may_mix_units: list[str] = field(default_factory=list)
    n_censored: dict[str, int] = field(default_factory=dict)


def resolve_missing_codes(
    rows: IdentifiedRows,
    data: DataConfig,
    features: Sequence[str],
    covariates: Collection[str],
    has_tasks: bool,
    log: ExclusionLog,
) -> tuple[IdentifiedRows, DataConfig]:
    """Return `rows` with inferred codes masked, and `data` with them listed under `missing`.

    Raise StudyError for a doubtful code, a code in the label, or mixed units.
    """
    table, index = rows.table, rows.table.column_index
    data = data.model_copy(update={"missing": _resolve_declared_codes(table, data)})
    table = replace(table, missing_codes=data.missing)
    label = index.find_column(data.label)
    # Classes that the study lists by value are what the user says they are.
    has_listed_classes = has_tasks or data.follow_up or data.classes
    checks_label = not has_listed_classes or any(rule.is_range for rule in data.classes.values())
    filters = {index.find_column(name): rule for name, rule in data.where.items()}
    sites = {data.site and index.find_column(data.site), *table.find_by_role(InferredRole.SITE)}
    used = dict.fromkeys([*features, *covariates, *(n for n in filters if filters[n].is_range)])
    used = {name: None for name in used if name not in sites and name != label}
    used |= {label: None} if checks_label else {}
    described = [name for item in data.describe or () for name in index.match_columns(item)]
    described += [name for name in table.columns if is_described_by_default(name) or is_age(name)]
    names = [name for name in used | dict.fromkeys(described) if name]
    if len(table) >= _MIN_ROWS_TO_CACHE:
        table = table.cache_numbers({*features} & {*names} - filters.keys())
    scan = scan_columns(table, names, len(rows) / max(1, count_distinct(rows.subjects)))

    if label in scan.certain:  # masking would exclude subjects, which the user must decide
        scan.possible[label] = [*scan.certain.pop(label), *scan.possible.get(label, ())]
    data = data.model_copy(update={"missing": (*data.missing, *_format_entries(scan.certain))})
    masked = replace(table, missing_codes=data.missing)
    if scan.possible or scan.may_mix_units:
        selected = table.is_matched(table.row_indices) & match_rows(masked, data.where)
        values = {name: scan.values[name][selected] for name in scan.values if name in used}
        _check_no_doubtful_values(table.take(selected), values, scan, data)
    if scan.certain:
        log.notices.append(
            f"These values are codes, and are read as missing: {describe_codes(scan, scan.certain)}"
            ". If one is a measurement, list it under `not_missing`, as in "
            f"{format_flag('not_missing', [*data.not_missing, _format_entries(scan.certain)[0]])}."
        )
    if censored := [f"{n:,} in {name!r}" for name, n in scan.n_censored.items()]:
        log.notices.append(
            f"Censored cells such as <5 are read as their limit: {format_list(censored)}."
        )
    return replace(rows, table=masked), data


def _resolve_declared_codes(table: JoinedTable, data: DataConfig) -> tuple[str, ...]:
    """Return `data.missing` in a form that a model can apply without `not_missing` or labels."""
    index = table.column_index
    entries = tuple(entry for entry in data.missing if entry not in data.not_missing)
    for scope, _ in map(split_scope, entries):
        index.require_columns(filter(None, [scope]), "`missing` (--missing)")
    for scope, value in map(split_scope, data.not_missing):
        for name in index.require_columns(filter(None, [scope]), "`not_missing` (--not-missing)"):
            codes = index.select_entries(entries, table.columns[name][0])
            if match_values(np.array(codes, np.object_), [value]).any():
                raise StudyError(
                    f"Both `missing` and `not_missing` apply to {value} in {name!r}. In `missing` "
                    f"(--missing), list it only where it is a code, as COLUMN={value}."
                )
    equivalents = []
    for name, (column, *_) in table.columns.items():
        if column.value_labels:
            codes = index.select_entries(entries, column._replace(value_labels=None))
            spellings = np.array(column.add_value_labels(codes), np.object_)
            equivalents += [
                f"{name}={text}"
                for text in spellings[~match_values(spellings, codes)]
                if is_number(text) == column.is_numeric  # the spelling that the cells have
            ]
    return (*entries, *equivalents)


def scan_columns(table: JoinedTable, names: Sequence[str], rows_per_subject: float) -> ColumnScan:
    """Return the undeclared codes in the numeric columns among `names`."""
    scan, alpha = ColumnScan(), _FALSE_ALARM_RATE / len(table.columns)
    extremes: dict[str, tuple[float, float]] = {}
    labelled = {name: labels for name in names if (labels := table.columns[name][0].value_labels)}
    for batch, matrix in _read_batches(table, names, scan) if len(table) > 1 else ():
        low, high = np.fmin.reduce(matrix, axis=1), np.fmax.reduce(matrix, axis=1)
        with np.errstate(invalid="ignore", over="ignore"):
            may_have_codes, may_mix_units = screen_columns(matrix, low, high)
        extremes.update(zip(batch, zip(low, high, strict=True), strict=True))
        scan.values |= {
            batch[index]: matrix[index].copy()
            for index in np.flatnonzero(may_have_codes | may_mix_units)
        }
        scan.may_mix_units += [batch[index] for index in np.flatnonzero(may_mix_units)]

    def inspect_column(name: str, known: Collection[float]) -> None:
        if name not in scan.values:
            scan.values[name] = table.read_unchecked_numbers(name)
        values, labels = scan.values[name], labelled.get(name, {})
        codes = find_codes(values, alpha, rows_per_subject, {*known} | labels.keys())
        for code, text in labels.items():
            if text.strip().lower() in MISSING_SPELLINGS and (values == code).any():
                codes[float(code)] = Verdict.CERTAIN
        scan.certain.pop(name, None)
        scan.possible.pop(name, None)
        for code, verdict in sorted(codes.items()):
            is_copy = verdict is Verdict.REPEATED and _are_copies(table, values == code, extremes)
            if not (is_copy or table.is_measurement(name, code)):
                result = scan.certain if verdict is Verdict.CERTAIN else scan.possible
                result.setdefault(name, []).append(code)

    for name in dict.fromkeys([*scan.values, *(name for name in labelled if name in extremes)]):
        inspect_column(name, ())
    # One table uses the same codes throughout.
    if known := {code for codes in scan.certain.values() for code in codes}:
        for name in (name for name, ends in extremes.items() if not known.isdisjoint(ends)):
            inspect_column(name, known)
    return scan


def _are_copies(
    table: JoinedTable, rows: BoolArray, extremes: Mapping[str, tuple[float, float]]
) -> bool:
    """Return whether only `rows` share an ordinary value of some column, which explains a tie."""
    selected = table.take(np.flatnonzero(rows)[:20])
    for name in islice(extremes, _MAX_COMPARED_COLUMNS):
        first, *others = selected.read_unchecked_numbers(name)
        is_shared = all(other == first for other in others) and first not in extremes[name]
        if is_shared and ((table.read_unchecked_numbers(name) == first) == rows).all():
            return True
    return False


def _read_batches(
    table: JoinedTable, names: Sequence[str], scan: ColumnScan
) -> Iterator[tuple[list[str], FloatArray]]:
    """Yield names and values, shape (n_names, n_rows), and count censored cells in `scan`."""
    size = max(1, _CELLS_PER_BATCH // len(table))
    for start in range(0, len(names), size):
        batch, numeric = names[start : start + size], {}
        parsed_columns = table.parse_columns([table.columns[name][0] for name in batch])
        for name, parsed in zip(batch, parsed_columns, strict=True):
            if table.is_text(name, parsed):
                continue
            numeric[name], (_, *duplicates) = parsed.values, table.columns[name]
            for other in table.parse_columns(duplicates) if duplicates else ():
                numeric[name] = np.where(np.isnan(numeric[name]), other.values, numeric[name])
            if parsed.censored is not None and parsed.censored.any():
                scan.n_censored[name] = int(parsed.censored.sum())
        if numeric:
            yield list(numeric), np.array(list(numeric.values()))


def _check_no_doubtful_values(
    table: JoinedTable, values: Mapping[str, FloatArray], scan: ColumnScan, data: DataConfig
) -> None:
    """Raise StudyError for a possible code or a second unit in `values`, the selected rows."""
    present = {
        name: remaining
        for name, codes in scan.possible.items()
        if name in values and (remaining := [code for code in codes if code in values[name]])
    }
    if present:
        name, codes = next(iter(present.items()))
        cell, location = table.locate_cell(table.columns[name][0], values[name] == codes[0])
        entries = _format_entries(present)
        as_codes = Suggestion("missing", [*table.missing_codes, *entries])
        as_measurements = Suggestion("not_missing", [*data.not_missing, *entries])
        raise StudyError(
            f"{location} is {cell}, which stands apart from the other values and may be a code "
            f"for a missing value: {describe_codes(scan, present)}.",
            t"For codes, set {as_codes}; for measurements, {as_measurements}.",
        )
    mixed = {}
    for name in (name for name in scan.may_mix_units if name in values):
        column = np.where(np.isin(values[name], scan.certain.get(name, ())), np.nan, values[name])
        second_unit = find_second_unit(column)
        if second_unit and not table.is_measurement(name, column[second_unit[0]][0]):
            mixed[name] = second_unit
    for name, (is_minority, power) in mixed.items():
        cell, location = table.locate_cell(table.columns[name][0], is_minority)
        entries = [*data.not_missing, *(f"{name}=*" for name in mixed)]
        raise StudyError(
            f"{location} is {cell}, one of {is_minority.sum():,} cells that differ from the rest "
            f"by a factor of about {10**power:,}. Units seem to be mixed in {format_list(mixed)}.",
            t"Convert the cells to one unit; or, if the values are correct, set "
            t"{Suggestion('not_missing', entries)}.",
        )


def describe_codes(scan: ColumnScan, codes: CodesByColumn) -> str:
    """Return each code with its number of cells and its columns."""
    counts: dict[str, dict[str, int]] = {}
    for name, values in codes.items():
        for code in values:
            counts.setdefault(format_code(code), {})[name] = int((scan.values[name] == code).sum())
    return "; ".join(
        f"{code} in {format_list(columns, 6)} ({format_count(sum(columns.values()), 'cell')})"
        for code, columns in counts.items()
    )


def _format_entries(codes: CodesByColumn) -> list[str]:
    return [f"{name}={format_code(code)}" for name, values in codes.items() for code in values]
