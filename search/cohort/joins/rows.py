"""Assign an id, a subject, a label and a time to each joined row."""

import re
import warnings
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pandas.tseries.api import guess_datetime_format

from search.cohort.columns import (
    BoolArray,
    FloatArray,
    TextArray,
    is_date,
    is_number,
    map_distinct,
    unify_spelling,
)
from search.cohort.joined_table import JoinedTable
from search.cohort.joins.assembly import AssembledTables, rank_by_content
from search.cohort.joins.ids import (
    SUBJECT_OPTION,
    RowIdentifier,
    check_ids_not_rounded,
    count_distinct,
    extract_subject,
    has_sessions,
    is_repeated,
    normalize_ids,
    read_key,
)
from search.cohort.joins.subjects import infer_subject_identifier, unify_subject_spellings
from search.cohort.model import ExclusionLog
from search.cohort.names.inference import (
    InferredRole,
    parse_visit_months,
    parse_visit_number,
    separate_words,
)
from search.config.data import DataConfig, KeyConfig, TimeConfig
from search.config.messages import StudyError

_MONTHS_PER_UNIT = {"days": 12 / 365.25, "months": 1.0, "years": 12.0}
_UNIT_PATTERNS = {"days": r"days?|mr delay", "months": r"months?", "years": r"years?|yrs?|age"}
_NOT_VISIT_TIME = re.compile(
    r"\b(to|until|birth\w*|dob|run\w*|user\w*|stamp|onset|death|conversion)\b"
)
_BIDS_SESSION = re.compile(r"_ses-([^_.]+)", re.I)


@dataclass(frozen=True)
class IdentifiedRows:
    """Rows of the joined table. Every array has shape (n_rows,)."""

    table: JoinedTable
    original_ids: TextArray  # as in the tables; row numbers if they have no id
    ids: TextArray  # unique
    subjects: TextArray
    labels: TextArray
    times: FloatArray  # as in `Timeline.values`
    joined_indices: NDArray[np.int64]  # into `AssembledTables.joined`

    def __len__(self) -> int:
        return len(self.ids)

    def take(self, rows: NDArray) -> Self:
        names = ("original_ids", "ids", "subjects", "labels", "times", "joined_indices")
        arrays = {name: getattr(self, name)[rows] for name in names}
        return replace(self, table=self.table.take(rows), **arrays)

    def exclude(self, excluded: BoolArray, reason: str | NDArray, log: ExclusionLog) -> Self:
        """Drop the `excluded` rows, and log each under the first source table that has it."""
        if not excluded.any():
            return self
        is_present = np.array([rows[excluded] >= 0 for rows in self.table.row_indices.values()])
        table_names = np.array(list(self.table.row_indices), object)[is_present.argmax(axis=0)]
        reasons = np.broadcast_to(np.asarray(reason, object), len(self))[excluded]
        log.rows += zip(table_names, self.ids[excluded], reasons, strict=True)
        return self.take(~excluded)


@dataclass(frozen=True)
class KeyColumns:
    """The columns, configured or inferred, that supply the label, ids, subject and time."""

    label: str | None
    has_ids: bool
    subject_identifier: RowIdentifier | None  # None if each id is a subject
    time: TimeConfig | None
    id_columns: frozenset[str]  # the first column of each identifier
    subject_column: str | None  # the source of the subject ids, if that is a single column


@dataclass(frozen=True)
class Timeline:
    """A time column's resolved configuration and values."""

    config: TimeConfig
    values: FloatArray  # months from any origin, or ordinal if `config.unit` is None; NaN: unknown


def identify_rows(
    assembled: AssembledTables, data: DataConfig, matched: BoolArray, for_prediction: bool
) -> tuple[IdentifiedRows, KeyColumns]:
    """Return all joined rows, sorted by subject, time and id, and the columns that define them.

    `matched` marks the rows that every required table has. With `for_prediction`, no column is
    required.
    """
    joined, table = assembled.joined, assembled.joined.table
    find = table.column_index.find_column
    label = find(data.label)
    if not for_prediction:
        label = table.column_index.require_column(data.label, "`label` (--label)")
    labels = unify_spelling(table.read_text(label)) if label else np.full(len(table), "", object)

    row_numbers = np.arange(1, len(table) + 1).astype(str).astype(object)
    ids = row_numbers if joined.ids is None else joined.ids
    excluded = table.column_index.match_any(data.exclude)
    identifiers = [i for i in joined.identifiers if i.is_explicit or i.display_name not in excluded]
    subject = infer_subject_identifier(identifiers, matched)
    if data.subject and (find(data.subject.column) or not for_prediction):
        subjects = read_key(table, data.subject, SUBJECT_OPTION, lenient=for_prediction)
        subject = RowIdentifier((data.subject,), subjects, is_explicit=True, is_subject=True)
    else:
        subject = subject and replace(subject, is_explicit=False)
        subjects = subject.values if subject else ids
        if has_sessions(subjects):
            subjects = map_distinct(extract_subject, subjects)
    if subject:
        check_ids_not_rounded(replace(subject, values=subject.values[matched]))
    if for_prediction:
        ids = np.where(ids == "", "row " + row_numbers, ids)
        subjects = np.where(subjects == "", ids, subjects)
    subjects = unify_subject_spellings(np.where(ids == "", "", subjects))

    timeline = _select_timeline(assembled, data, subjects, for_prediction)
    times = timeline.values if timeline else _parse_session_times(ids)
    time = timeline.config if timeline else None
    rows = IdentifiedRows(table, ids, ids, subjects, labels, times, np.arange(len(table)))
    if joined.ids is not None:
        rows = _make_ids_unique(_sort_rows(rows), assembled, time, matched)
    id_columns = frozenset(filter(None, (find(i.keys[0].column) for i in joined.identifiers)))
    keys = next((i.keys for i in (subject, *joined.identifiers) if i), ())
    subject_column = keys[0].column if len(keys) == 1 else None
    has_ids = joined.ids is not None
    return rows, KeyColumns(label, has_ids, subject, time, id_columns, subject_column)


def _sort_rows(rows: IdentifiedRows) -> IdentifiedRows:
    keys = pd.DataFrame({"subject": normalize_ids(rows.subjects)})
    keys["time"] = np.nan_to_num(rows.times, nan=np.inf)
    keys["id"] = normalize_ids(rows.original_ids)
    groups = keys.groupby(list(keys), sort=True).ngroup().to_numpy()
    return rows.take(np.argsort(rank_by_content(rows.table, groups), kind="stable"))


def _make_ids_unique(
    rows: IdentifiedRows, assembled: AssembledTables, time: TimeConfig | None, matched: BoolArray
) -> IdentifiedRows:
    """Append the visit to repeated ids, and then a counter to those that still repeat."""
    ids = rows.ids
    if time and (assembled.conventions or is_repeated(ids).any()):
        column = (*rows.table.find_by_role(InferredRole.VISIT), time.column)[0]
        visits = read_key(rows.table, KeyConfig(column=column), "`time`")
        ids = np.where((visits == "") | (ids == ""), ids, ids + "_" + visits)
    # A row with a missing or placeholder id will be excluded; log it under any other id it has.
    for identifier in assembled.joined.identifiers:
        needs_id = (ids == "") | (is_repeated(ids) & ~matched[rows.joined_indices])
        if needs_id.any():
            others = identifier.values[rows.joined_indices]
            is_usable = (others != "") & ~is_repeated(others) & ~pd.Index(others).isin(ids)
            ids = np.where(needs_id & is_usable, others, ids)
    if (ids == "").any():
        row_numbers = np.max(list(rows.table.row_indices.values()), axis=0) + 1
        ids = np.where(ids == "", "row " + row_numbers.astype(str).astype(object), ids)
    while (repeated := is_repeated(ids)).any():
        counters = pd.Series(ids).groupby(ids).cumcount().to_numpy() + 1
        ids = np.where(repeated, ids + "#" + counters.astype(str).astype(object), ids)
    return replace(rows, ids=ids)


def check_no_conflicting_rows(
    rows: IdentifiedRows, assembled: AssembledTables, key_columns: KeyColumns
) -> None:
    """Raise StudyError if rows share an id, are not visits of one subject, and disagree."""
    for conflict in assembled.joined.conflicts:
        conflict.take(rows.joined_indices).check_unique()
    ids = normalize_ids(rows.original_ids)
    if not (repeated := is_repeated(ids)).any():
        return
    columns = {"id": ids, "subject": rows.subjects, "time": rows.times, "label": rows.labels}
    frame = pd.DataFrame(columns)[repeated]
    n_ids, subject = count_distinct(ids), key_columns.subject_identifier
    are_scan_ids = n_ids > count_distinct(rows.subjects) and frame["time"].isna().all()
    # A few repeated ids, with no evidence that they are visits, are data-entry errors.
    few_repeat = frame["id"].nunique() <= max(2, 0.1 * n_ids)
    are_errors = few_repeat and not (subject and subject.is_explicit)
    is_scan_id = few_repeat & (ids != normalize_ids(rows.subjects))[repeated]
    labeled = frame[(frame["label"] != "") & (frame["time"].notna() | are_errors | is_scan_id)]
    for differing, counts in (
        ("subjects", frame.groupby("id")["subject"].transform("nunique")),
        ("labels", labeled.groupby(["id", "time"], dropna=False)["label"].transform("nunique")),
        ("values", frame.groupby("id")["id"].transform("size") * (are_scan_ids and are_errors)),
    ):
        if (counts > 1).any():
            raise StudyError(
                f"The id {rows.original_ids[(counts > 1).idxmax()]!r} has conflicting rows, with "
                f"different {differing}.",
                "Delete the wrong row or, if both are correct, name the columns that distinguish "
                "them: `id: [SUBJECT, VISIT]` (--id SUBJECT VISIT).",
            )


def _select_timeline(
    assembled: AssembledTables, data: DataConfig, subjects: TextArray, for_prediction: bool
) -> Timeline | None:
    """Read the column `data.time`, else the dialect's visit column, else an inferred one."""
    table, conventions = assembled.joined.table, assembled.conventions
    if data.time and (not for_prediction or table.column_index.find_column(data.time.column)):
        try:
            return read_timeline(table, data.time)
        except StudyError:
            if not for_prediction or data.follow_up or data.visits == "baseline":
                raise
    if conventions and conventions.visit_column in table.columns:
        return read_timeline(table, TimeConfig(column=conventions.visit_column, unit="visit"))
    return _infer_timeline(table, subjects) if is_repeated(subjects).any() else None


def _list_visit_time_columns(table: JoinedTable, *roles: InferredRole) -> list[str]:
    return [n for n in table.find_by_role(*roles) if not _NOT_VISIT_TIME.search(separate_words(n))]


def _infer_timeline(table: JoinedTable, subjects: TextArray) -> Timeline | None:
    """Return the best time column that varies within subjects, or None."""
    ranked = []
    for name in _list_visit_time_columns(table, InferredRole.TIME, InferredRole.VISIT)[:10]:
        with suppress(StudyError):
            timeline = read_timeline(table, TimeConfig(column=name))
            visits = pd.DataFrame({"subject": subjects, "time": timeline.values}).dropna()
            n_visits, unit = len(visits.drop_duplicates()), timeline.config.unit
            if n_visits > visits["subject"].nunique():
                ranked.append(((unit is None, -n_visits, unit == "date", name), timeline))
    return min(ranked, key=lambda pair: pair[0])[1] if ranked else None


def _parse_session_times(ids: TextArray) -> FloatArray:
    """Return the months, or else the numbers, of the BIDS sessions in `ids`; NaN without one."""
    if not has_sessions(ids):
        return np.full(len(ids), np.nan)
    codes = map_distinct(lambda text: m[1] if (m := _BIDS_SESSION.search(text)) else "", ids)
    months = map_distinct(parse_visit_months, codes, float)
    is_ordinal = np.isnan(months[codes != ""]).any()
    return map_distinct(parse_visit_number, codes, float) if is_ordinal else months


def read_timeline(table: JoinedTable, time: TimeConfig) -> Timeline:
    """Parse a column of numbers, dates or visit codes, inferring the unit if `time` has none."""
    name = table.column_index.require_column(time.column, "`time`")
    text = table.read_text(name)
    sample = list(filter(None, pd.unique(text)[:200]))

    def build_timeline(unit: str | None, values: FloatArray) -> Timeline:
        return Timeline(time.model_copy(update={"column": name, "unit": unit}), values)

    unit: Any = time.unit
    if unit is None and (time.format or (sample and all(map(is_date, sample)))):
        unit = "date"
    elif unit is None and sum(map(is_number, sample)) > len(sample) / 2:
        words = separate_words(name)
        units = [
            key for key, regex in _UNIT_PATTERNS.items() if re.search(rf"\b({regex})\b", words)
        ]
        if len(units) != 1:
            return Timeline(time.model_copy(update={"column": name}), table.read_numbers(name))
        unit = units[0]
    if unit in _MONTHS_PER_UNIT:
        return build_timeline(unit, table.read_numbers(name) * _MONTHS_PER_UNIT[unit])
    if unit == "date":
        return build_timeline(unit, _parse_dates(text, name, time.format))
    months = map_distinct(parse_visit_months, text, float)
    if not (invalid := np.isnan(months) & (text != "")).any():
        return build_timeline("visit", months)
    numbers = map_distinct(parse_visit_number, text, float)
    if unit is None and not (np.isnan(numbers) & (text != "")).any():
        return build_timeline(None, numbers)
    raise StudyError(
        f"{text[invalid][0]!r} in the time column {name!r} is not a number, a date or a visit "
        "code such as bl or m06.",
        "Correct it, list it under `missing` (--missing), or change `time`.",
    )


def _guess_date_formats(example: str) -> set[str | None]:
    if re.match(r"\d{4}-", example):
        return {"ISO8601"}
    if match := re.fullmatch(r"\d\d?([./-])(\d\d?|[A-Za-z]{3})\1\d\d", example):
        orders = ("dmy", "mdy") if match[2].isdigit() else ("dby",)
        return {match[1].join(f"%{field}" for field in order) for order in orders}
    if re.match(r"\d{4}", example):
        return {guess_datetime_format(example)}
    with warnings.catch_warnings(action="ignore"):  # pandas warns if the date contradicts dayfirst
        return {guess_datetime_format(example, dayfirst=dayfirst) for dayfirst in (False, True)}


def _parse_dates(text: TextArray, name: str, date_format: str | None) -> FloatArray:
    """Return months since 1970. All formats that parse the column must agree."""
    codes, distinct = pd.factorize(pd.Series(text, dtype=object).mask(text == ""))
    example = distinct[0] if len(distinct) else "2000-01-01"
    formats = [date_format] if date_format else sorted(filter(None, _guess_date_formats(example)))
    days = []
    for candidate in formats:
        with suppress(ValueError, re.error):
            dates = pd.to_datetime(distinct, format=candidate, utc=True)
            days.append(((dates - pd.Timestamp(0, tz="UTC")) / pd.Timedelta(days=1)).to_numpy())
    if not days or not np.array_equal(days[0], days[-1]):
        problem = "could have the day or the month first" if days else "are not all in one format"
        raise StudyError(
            f"The dates in {name!r}, such as {example!r}, {problem}. Write them as 2020-01-31, or "
            f"set their format: time: {{column: {name}, format: '%d/%m/%Y'}}."
        )
    return np.append(days[0], np.nan)[codes] * _MONTHS_PER_UNIT["days"]


def find_scan_dates(table: JoinedTable, table_name: str) -> FloatArray | None:
    """Return months since 1970 from the first column of scan dates in `table_name`, or None."""
    for name in _list_visit_time_columns(table, InferredRole.TIME):
        if table.get_table_name(name) == table_name:
            with suppress(StudyError):
                timeline = read_timeline(table, TimeConfig(column=name))
                if timeline.config.unit == "date":
                    return timeline.values
    return None


def compute_annual_change(
    scores: pd.DataFrame, subjects: TextArray, months: FloatArray
) -> pd.DataFrame:
    """Return least-squares slopes per year: one row per subject, one column per changing score."""
    slopes = {}
    for name, values in scores.items():
        visits = pd.DataFrame({"years": months / 12, "score": values.to_numpy()}, index=subjects)
        visits = visits.dropna()
        centered = visits - visits.groupby(level=0).transform("mean")
        sums = centered.mul(centered["years"], axis=0).groupby(level=0).sum()
        slope = (sums["score"] / sums["years"])[sums["years"] > 1e-9]
        if (slope.abs() > 1e-9).any():
            slopes[name] = slope
    return pd.DataFrame(slopes).rename_axis("subject")
