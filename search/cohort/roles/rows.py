"""Select the cohort's rows, logging each exclusion, and derive labels from follow-up visits."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pandas as pd

from search.cohort.columns import (
    MISSING_SPELLINGS,
    BoolArray,
    FloatArray,
    TextArray,
    is_number,
    map_distinct,
    match_values,
    normalize_value,
)
from search.cohort.dialects.base import RowAnnotation
from search.cohort.joined_table import (
    JoinedTable,
    describe_condition_failure,
    evaluate_condition,
    match_listed_values,
    match_rows,
)
from search.cohort.joins.assembly import AssembledTables
from search.cohort.joins.ids import count_distinct, is_repeated
from search.cohort.joins.rows import (
    IdentifiedRows,
    KeyColumns,
    check_no_conflicting_rows,
    find_scan_dates,
    read_timeline,
)
from search.cohort.model import ExclusionLog
from search.cohort.names.inference import InferredRole, infer_role, parse_visit_months
from search.config.data import DataConfig, FollowUpConfig
from search.config.messages import StudyError, suggest_not_missing
from search.config.options import suggest_name

MAX_SCAN_DELAY = 6  # months
NORMAL, MCI, DEMENTIA, OTHER = range(4)
PROGRESSED = "normal at baseline, and progressed"
_MISSING, _UNKNOWN = -1, -2
_DEFAULT_DIAGNOSES = (  # by stage
    ("cn", "nl", "nc", "hc", "cu", "smc", "normal", "control", "healthy", "cognitively normal",
     "nondemented"),
    ("mci", "emci", "lmci", "amci", "mild cognitive impairment"),
    ("ad", "dementia", "demented", "alzheimer", "alzheimer's", "alzheimer's disease",
     "ad dementia"),
    ("other dementia",),
)  # fmt: skip
_CALENDAR_SLACK = 0.05  # months; three calendar years can be a day short of 36 average months


@dataclass(frozen=True)
class FollowUpOutcome:
    label: str = ""
    reason: str = ""  # why there is no label
    conversion_time: float = np.inf  # months after the first visit


def _parse_stages(diagnoses: TextArray, config: FollowUpConfig) -> np.ndarray:
    configured = (config.normal, config.mci, config.dementia, config.other)
    stage_of = {"": _MISSING} | {
        normalize_value(name): stage
        for names in (_DEFAULT_DIAGNOSES, configured)
        for stage, spellings in enumerate(names)
        for name in spellings
    }

    def parse_stage(diagnosis: str) -> int:
        key = normalize_value(diagnosis)
        return stage_of.get(key, stage_of.get(key.rpartition(" to ")[2], _UNKNOWN))

    stages = map_distinct(parse_stage, diagnoses, int)
    if unknown := sorted(set(diagnoses[stages == _UNKNOWN])):
        raise StudyError(
            f"`follow_up` does not know the diagnoses {', '.join(map(repr, unknown[:8]))}.",
            "List them by stage: follow_up: {normal: [...], mci: [...], dementia: [...], other: "
            "[...]}.",
        )
    return stages


def derive_outcome(visits: Sequence[tuple[float, int]], config: FollowUpConfig) -> FollowUpOutcome:
    """Return the outcome of one subject's sorted (months since first visit, stage) pairs."""
    first_stage = next((stage for months, stage in visits if months == 0), None)
    if first_stage is None:
        return FollowUpOutcome(reason="no diagnosis at baseline")
    deadline = config.horizon + config.tolerance + _CALENDAR_SLACK
    # Later visits are ignored, except the first one, which establishes the stage at the horizon.
    horizon = config.horizon - _CALENDAR_SLACK
    closing_time = next((months for months, _ in visits if months >= horizon), None)
    last = max(deadline, closing_time or 0)
    observed = [(months, stage) for months, stage in visits if months <= last]
    stages = [stage for _, stage in observed]
    if OTHER in stages:
        return FollowUpOutcome(reason="another diagnosis than CN, MCI or AD")
    if stages != sorted(stages):
        return FollowUpOutcome(reason="the diagnosis reverted")
    if first_stage == DEMENTIA:
        return FollowUpOutcome("AD")
    progression_time = next((months for months, stage in observed if stage > first_stage), None)
    if progression_time is None:
        if closing_time is None:
            return FollowUpOutcome(reason=f"followed for less than {config.horizon:g} months")
        return FollowUpOutcome("CN" if first_stage == NORMAL else "sMCI")
    if progression_time > deadline:
        return FollowUpOutcome(reason="progressed, but no visit shows whether within the horizon")
    if first_stage == NORMAL and not config.normal_converters:
        return FollowUpOutcome(reason=PROGRESSED)
    label = "cCN" if first_stage == NORMAL else "cMCI"
    return FollowUpOutcome(label, conversion_time=progression_time)


def derive_outcomes(
    subjects: TextArray, months: FloatArray, diagnoses: TextArray, config: FollowUpConfig
) -> list[FollowUpOutcome]:
    """Return the outcome of each row's subject. `months` count from the subject's first visit."""
    stages = _parse_stages(diagnoses, config)
    codes, distinct = pd.factorize(subjects)
    histories: list[list[tuple[float, int]]] = [[] for _ in distinct]
    known = np.flatnonzero((stages != _MISSING) & ~np.isnan(months))
    known = known[np.argsort(months[known], kind="stable")]
    visits = (array[known].tolist() for array in (codes, months, stages))
    for code, time, stage in zip(*visits, strict=True):
        histories[code].append((time, stage))
    outcomes = [derive_outcome(history, config) for history in histories]
    return [outcomes[code] for code in codes]


def infer_visits_option(assembly: AssembledTables, data: DataConfig) -> str:
    """Return the default of `visits`. A `where` that selects a later visit code needs "all"."""
    filters = (rule for name, rule in data.where.items() if infer_role(name) is InferredRole.VISIT)
    has_later = any(parse_visit_months(code) > 0 for rule in filters for code in rule.values or ())
    return "baseline" if data.follow_up or (assembly.conventions and not has_later) else "all"


def select_rows(
    rows: IdentifiedRows,
    assembly: AssembledTables,
    data: DataConfig,
    keys: KeyColumns,
    tables: Collection[str],
    features: Sequence[str],
    log: ExclusionLog,
    for_prediction: bool = False,
) -> IdentifiedRows:
    """Return the rows that have a match in all `tables` and a value for any of `features`.

    With `for_prediction`, a row needs no label or time, and `where` is not applied.
    """
    rows = rows.exclude(rows.original_ids == "", "no id", log)
    for table in tables:  # the subject may be missing only because its table has no such row
        is_unmatched = (rows.subjects == "") & (rows.table.row_indices[table] < 0)
        rows = rows.exclude(is_unmatched, f"no match in {table}", log)
    rows = rows.exclude(rows.subjects == "", "no subject", log)
    # A second label is a conflict even if `where` would drop it.
    find_column = rows.table.column_index.find_column
    where = {name: rule for name, rule in data.where.items() if find_column(name) != keys.label}
    used = rows.table.is_matched(tables) & match_rows(rows.table, {} if for_prediction else where)
    check_no_conflicting_rows(rows.take(used), assembly, keys)
    if not for_prediction:
        _check_subject_count(rows.take(rows.table.is_matched(tables)), 1, log)
        _check_time_known(rows, keys, data)

    # A dialect's visit codes already count from the first visit, but a new scan may be of any.
    has_visit_codes = assembly.conventions and keys.time and keys.time.unit == "visit"
    if (data.visits == "baseline" or data.follow_up) and (for_prediction or not has_visit_codes):
        rows = _rebase_times(rows, tables, features)
    unlabelled_reasons: dict[str, str] = {}
    if data.follow_up and keys.time and keys.time.unit:
        visits, (rows, unlabelled_reasons) = rows, _label_by_follow_up(rows, data.follow_up)
        if not for_prediction:
            _check_no_longitudinal_scans(assembly, data.follow_up)
            _check_diagnoses_change(visits, data.label)
    elif data.follow_up:
        rows = _keep_outcome_labels(rows)
    if not for_prediction:
        _check_class_values(data, rows.labels)

    for table in tables:
        rows = rows.exclude(rows.table.row_indices[table] < 0, f"no match in {table}", log)
    if data.visits == "baseline":
        rows = _keep_first_visits(rows, log, for_prediction)
        rows = _exclude_late_scans(rows, keys, features, log)
    reasons = assembly.get_annotations(RowAnnotation.EXCLUSION, rows.table)
    rows = rows.exclude(reasons != "", reasons, log)
    if not for_prediction:
        rows = _exclude_unlabelled(_apply_where(rows, data, log), assembly, unlabelled_reasons, log)
    if features:
        rows = rows.exclude(_find_empty_rows(rows.table, features), "no measures", log)
    if data.visits == "baseline" and not for_prediction:
        repeated = pd.Series(rows.subjects).duplicated().to_numpy()
        rows = rows.exclude(repeated, "another row has the baseline visit", log)
    _check_subject_count(rows, 1 if for_prediction else 2, log)
    return rows


def _check_class_values(data: DataConfig, labels: TextArray) -> None:
    """Reject a mistyped value in `classes`, which would silently omit rows from its class."""
    present = np.array(sorted(set(labels) - {""}), object)
    for name, rule in data.classes.items():
        for value in (*(rule.values or ()), *(rule.other_than or ())):
            if not match_listed_values(present, [value]).any() and not is_number(value):
                advice = suggest_name(value, present)
                if value.lower() in MISSING_SPELLINGS:
                    advice = suggest_not_missing(value)
                raise StudyError(
                    f"The class {name!r} in `classes` lists {value!r}, which is not a value of the "
                    f"label. {advice}"
                )


def _keep_first_visits(
    rows: IdentifiedRows, log: ExclusionLog, for_prediction: bool
) -> IdentifiedRows:
    if not for_prediction:
        rows = rows.exclude(np.isnan(rows.times), "the time of the visit is unknown", log)
    later = rows.times > 0 if for_prediction else rows.times != 0
    if later.any() and not for_prediction:
        log.notices.append("Only baseline visits are used. `visits: all` uses every visit.")
    return rows.exclude(later, "not the baseline visit", log)


def _exclude_unlabelled(
    rows: IdentifiedRows,
    assembly: AssembledTables,
    unlabelled_reasons: dict[str, str],
    log: ExclusionLog,
) -> IdentifiedRows:
    excluded_labels = assembly.conventions.excluded_labels if assembly.conventions else {}
    reasons = map_distinct(lambda label: excluded_labels.get(label, ""), rows.labels)
    missing = rows.labels == ""
    reasons[missing] = [unlabelled_reasons.get(name, "blank label") for name in rows.ids[missing]]
    return rows.exclude(reasons != "", reasons, log)


def check_no_shared_scans(rows: IdentifiedRows, features: Sequence[str]) -> None:
    """Reject a scan that is joined to several visits: it would get other time points' labels."""
    tables = sorted(set(map(rows.table.get_table_name, features)))
    shared = pd.DataFrame({table: rows.table.row_indices[table] for table in tables}).duplicated()
    if shared.any():
        other = " or ".join(table for table in rows.table.row_indices if table not in tables)
        raise StudyError(
            f"{other} has several, conflicting rows for the one scan of "
            f"{rows.original_ids[shared.argmax()]!r} in {', '.join(tables)}.",
            "Delete the wrong rows, match visits too with `id: [SUBJECT, VISIT]` (--id SUBJECT "
            "VISIT), or set `visits: baseline` if the scans belong to the first visit.",
        )


def _rebase_times(
    rows: IdentifiedRows, tables: Collection[str], features: Sequence[str]
) -> IdentifiedRows:
    """Return `rows` with times relative to each subject's first scan."""
    scanned = _find_scans(rows, tables, features)
    times = np.where(is_repeated(rows.subjects), rows.times, np.nan_to_num(rows.times))
    first = pd.Series(np.where(scanned, times, np.nan)).groupby(rows.subjects).transform("min")
    return replace(rows, times=times - first.to_numpy())


def _find_scans(
    rows: IdentifiedRows, tables: Collection[str], features: Sequence[str]
) -> BoolArray:
    """Return a mask of the rows with features or, for a subject with none, the matched rows."""
    matched = rows.table.is_matched(tables)
    measured = matched.copy()
    measured[matched] = ~_find_empty_rows(rows.table.take(matched), features)
    return measured | (matched & ~pd.Index(rows.subjects).isin(rows.subjects[measured]))


def _exclude_late_scans(
    rows: IdentifiedRows, keys: KeyColumns, features: Sequence[str], log: ExclusionLog
) -> IdentifiedRows:
    """Exclude scans dated far from the first visit, which a join on subject alone can match."""
    if keys.time is None or keys.time.unit != "date" or not len(rows):
        return rows
    time_table = rows.table.get_table_name(keys.time.column)
    far = np.zeros(len(rows), bool)
    for table in set(map(rows.table.get_table_name, features)) - {time_table}:
        if (dates := find_scan_dates(rows.table, table)) is not None:
            far |= np.abs(dates - read_timeline(rows.table, keys.time).values) > MAX_SCAN_DELAY
    return rows.exclude(far, f"scanned over {MAX_SCAN_DELAY} months from baseline", log)


def _check_time_known(rows: IdentifiedRows, keys: KeyColumns, data: DataConfig) -> None:
    if data.follow_up and (keys.time is None or keys.time.unit is None):
        column = keys.time.column if keys.time else "COLUMN"
        raise StudyError(
            "`follow_up` needs each subject's visits, with their time and its unit.",
            f"Set `subject` (--subject) and time: {{column: {column}, unit: months}}; the unit "
            "may also be days, years or date.",
        )
    has_visits = is_repeated(rows.subjects).any()
    if data.visits == "baseline" and has_visits and np.isnan(rows.times).all():
        raise StudyError(
            "`visits: baseline` needs to know which visit came first.",
            "Name the column that holds the time or the number of the visit with `time`.",
        )


def _check_no_longitudinal_scans(assembly: AssembledTables, config: FollowUpConfig) -> None:
    later = [source.name for source in assembly.sources if source.uses_later_scans]
    if later and not config.longitudinal_scans:
        raise StudyError(
            f"The measures of {later[0]} come from FreeSurfer's longitudinal stream, which uses a "
            "subject's later scans and so can leak the future into a prediction of conversion.",
            "Use the cross-sectional ones, or accept that with follow_up: {longitudinal_scans: "
            "true}.",
        )


def _check_diagnoses_change(rows: IdentifiedRows, label: str) -> None:
    """Reject a first or final diagnosis that is copied to every visit: it dates no conversion."""
    known = pd.DataFrame({"subject": rows.subjects, "label": rows.labels})[rows.labels != ""]
    if not known.drop_duplicates()["subject"].duplicated().any():
        raise StudyError(
            f"No subject's {label!r} changes between visits, so it is not the diagnosis at each "
            "visit and `follow_up` cannot date a conversion.",
            "Set `label` (--label) to that diagnosis, or replace `follow_up` with `visits: "
            "baseline` to predict this label.",
        )


def _label_by_follow_up(
    rows: IdentifiedRows, config: FollowUpConfig
) -> tuple[IdentifiedRows, dict[str, str]]:
    """Return `rows` with outcome labels, and the reason for each id that has none."""
    outcomes = derive_outcomes(rows.subjects, rows.times, rows.labels, config)
    converted = rows.times >= np.array([outcome.conversion_time for outcome in outcomes])
    labels = np.where(converted, "", np.array([outcome.label for outcome in outcomes], object))
    reasons = {
        row_id: outcome.reason or "scanned after conversion"
        for row_id, outcome, label in zip(rows.ids, outcomes, labels, strict=True)
        if not label
    }
    return replace(rows, labels=labels), reasons


def _keep_outcome_labels(rows: IdentifiedRows) -> IdentifiedRows:
    """Clear the labels that are not already outcomes; without visit times none can be derived."""
    is_outcome = match_values(rows.labels, ["CN", "cCN", "sMCI", "cMCI", "AD"])
    return replace(rows, labels=np.where(is_outcome, rows.labels, ""))


def _apply_where(rows: IdentifiedRows, data: DataConfig, log: ExclusionLog) -> IdentifiedRows:
    for column, condition in data.where.items():
        name = rows.table.column_index.require_column(column, "`where`")
        text = rows.table.read_listed_text(name, condition)
        read_numbers = partial(rows.table.read_range_numbers, name)
        satisfied = evaluate_condition(condition, text, read_numbers)
        present = sorted(set(text) - {""})
        for value in (*(condition.values or ()), *(condition.other_than or ())):
            if not match_listed_values(np.array(present, object), [value]).any():
                if rows.table.count_read_as_missing(name, value):
                    raise StudyError(
                        f"`where` lists {value!r} for {name!r}. {suggest_not_missing(value)}"
                    )
                message = f"`where` lists {value!r}, which no row has in {name!r}."
                if not satisfied.any():
                    raise StudyError(f"{message} {suggest_name(normalize_value(value), present)}")
                log.notices.append(f"`where` lists a value that no row has in {name!r}.")
        failures = (describe_condition_failure(condition), "blank")
        reasons = np.array([f"`where`: {name} is {failure}" for failure in failures], object)
        rows = rows.exclude(~satisfied, reasons[(text == "").astype(int)], log)
    return rows


def _find_empty_rows(table: JoinedTable, features: Sequence[str]) -> BoolArray:
    """Return a mask of the rows that lack all `features`. One column usually rules out most."""
    rows = np.arange(len(table))
    remaining = table
    for name in features:
        missing = remaining.is_missing(name)
        if not missing.any():
            return np.zeros(len(table), bool)
        if not missing.all():
            rows, remaining = rows[missing], remaining.take(missing)
    return np.isin(np.arange(len(table)), rows)


def _check_subject_count(rows: IdentifiedRows, min_subjects: int, log: ExclusionLog) -> None:
    if (n_subjects := count_distinct(rows.subjects)) < min_subjects:
        counts = Counter(reason for _, _, reason in log.rows).most_common(5)
        reasons = "; ".join(f"{count:,} ({reason})" for reason, count in counts) or "none"
        raise StudyError(
            f"Too few subjects are left: {n_subjects}. Rows left out: {reasons}.",
            "Check the tables, `label` (--label), `id` (--id) and `where`.",
        )
