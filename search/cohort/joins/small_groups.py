"""Find the small groups of rows that share their measurements: subjects, or relatives."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd

from search.cohort.columns import TextArray, ValueArray, is_missing
from search.cohort.dialects import DIALECTS
from search.cohort.joined_table import JoinedTable
from search.cohort.joins.candidates import extract_tokens, read_code_columns
from search.cohort.joins.ids import count_distinct, extract_pattern, is_repeated
from search.cohort.joins.rows import IdentifiedRows, KeyColumns
from search.cohort.joins.sharing import (
    ALPHA,
    MIN_CORRELATION,
    IntArray,
    Measurements,
    analyze_variance,
    compute_label_p_value,
    encode_groups,
    encode_terms,
    has_equal_sizes,
    sample_row_indices,
)
from search.cohort.names.inference import InferredRole, is_subject_trait, separate_words
from search.config.data import DataConfig
from search.config.messages import StudyError, Suggestion

_MIN_GROUPS, _MIN_LARGE_GROUPS = 5, 10
_MAX_SMALL_SIZE = 4.5  # a larger group is a subject only if its rows share the label too
_MIN_LABEL_CORRELATION = 0.7
_MAX_INTEGER_COLUMNS = 10  # with more, the measurements are integers
_MAX_NUMERIC_COLUMNS = 2  # if more of them group the rows, the cause is duplicated rows
_ID_ROLES = (InferredRole.SUBJECT, InferredRole.ID, InferredRole.OTHER_ID)
_DIALECT_PATTERNS = [pattern for dialect in DIALECTS for pattern in dialect.subject_id_patterns]


class SmallGroups(NamedTuple):
    subject: str | None = None  # the column that identifies subjects, if no other does
    kinship_columns: tuple[str, ...] = ()


class _Sample(NamedTuple):
    """A random sample of the rows, on which the candidates are tested."""

    rows: IdentifiedRows
    measurements: Measurements
    fraction: float


def find_small_groups(rows: IdentifiedRows, data: DataConfig, keys: KeyColumns) -> SmallGroups:
    """Return the columns that group `rows`. Raise StudyError if the subject is in doubt."""
    sampled = rows.take(sample_row_indices(len(rows)))
    excluded = rows.table.column_index.match_any(data.exclude)
    measurements = Measurements.from_table(sampled.table, sampled.labels, {keys.label, *excluded})
    sample = _Sample(sampled, measurements, len(sampled) / len(rows))
    has_visits = is_repeated(rows.subjects).any()
    is_settled = data.subject or (keys.subject_identifier and has_visits)
    columns = _read_candidates(sampled.table, data) if data.family is None else {}
    tokens = {} if is_settled or not keys.subject_column else extract_tokens(sampled.subjects)
    # A token that merely repeats a column is left to the column.
    partitions = {pd.factorize(column)[0].tobytes() for column in columns.values()}
    distinct = {p: t for p, t in tokens.items() if pd.factorize(t)[0].tobytes() not in partitions}
    groupings = dict(_select_groupings(columns | distinct, sample))
    patterns = [
        pattern for pattern in list(groupings) if pattern in tokens and groupings.pop(pattern)
    ]
    for name in (name for name in excluded if groupings.pop(name, False) and not is_settled):
        raise StudyError(
            f"Rows with the same {name!r} share their measurements, but that column is excluded, "
            "so they could be on both sides of a split.",
            t"Remove it from `exclude`, or set {Suggestion('subject', name)}. To ignore it, set "
            t"`family: []`.",
        )
    if not (data.subject or keys.subject_identifier or has_visits or patterns):
        for name in (name for name in groupings if groupings[name]):
            if not rows.table.is_missing(name).any():
                return SmallGroups(name)
    if tokens and (patterns := patterns or _find_stem_patterns(tokens, sample)):
        raise _build_stem_error(pd.unique(rows.subjects), str(keys.subject_column), patterns[-1])
    named = _find_named_groups(rows, data) if data.family is None else ()
    return SmallGroups(None, tuple(dict.fromkeys([*named, *groupings])))


def _read_candidates(table: JoinedTable, data: DataConfig) -> dict[str, ValueArray]:
    """Return the columns of codes whose meaning neither the study nor their name settles."""
    listed = [item for config in data.features.values() for item in config.columns]
    listed += [*data.include, *data.confounds, *(data.describe or ()), data.site or "", data.label]
    stated = set(table.column_index.match_any(item for item in listed if item != "*"))
    roles = (None, InferredRole.QUALITY, InferredRole.KINSHIP_GROUP, *_ID_ROLES)
    names = [
        name
        for name, (first, *_) in table.columns.items()
        if first.inferred_role in roles and not (first.is_imaging or name in stated)
    ]
    columns = read_code_columns(table, names)
    numeric = {name for name, column in columns.items() if column.dtype != object}
    if len(numeric) > _MAX_INTEGER_COLUMNS:
        columns = {n: c for n, c in columns.items() if n not in numeric or has_equal_sizes(c)}
    return {name: column for name, column in columns.items() if not is_subject_trait(name)}


def _find_named_groups(rows: IdentifiedRows, data: DataConfig) -> Iterator[str]:
    """Yield the columns that are named as ids of relatives, or as other ids of a few subjects."""
    table = rows.table.take(np.flatnonzero(~pd.Series(rows.subjects).duplicated()))
    stated = (data.label, data.site or "", *data.exclude, *data.include, *data.confounds)
    ignored = table.column_index.match_any(stated)
    names = table.find_by_role(InferredRole.KINSHIP_GROUP, *_ID_ROLES[1:])[:30]
    for name in (name for name in names if name not in ignored):
        sizes = pd.Series(table.read_raw_text(name)).value_counts().drop("", errors="ignore")
        has_many = len(sizes) >= _MIN_LARGE_GROUPS
        if table.get_inferred_role(name) is not InferredRole.KINSHIP_GROUP:
            is_group = has_many and 1 < sizes.max() <= 2 * _MAX_SMALL_SIZE
        else:  # `household` may also hold a size, and `family` a history of the disease
            is_group = has_many or separate_words(name).endswith("id")
        if is_group:
            yield name


def _select_groupings(
    candidates: Mapping[str, ValueArray], sample: _Sample
) -> Iterator[tuple[str, bool]]:
    """Yield the small groupings, finest first, and whether each shares measurements or only labels.

    Any attribute of a subject groups their rows. So each round keeps one row of every group that
    is already known.
    """
    rows = np.flatnonzero(~pd.Series(sample.rows.subjects).duplicated())
    candidates = {n: c for n, c in candidates.items() if _estimate_size(c, rows, sample) > 1}
    alpha = ALPHA / max(1, len(candidates))
    while candidates:
        scores = {n: _score_grouping(n, c, rows, sample, alpha) for n, c in candidates.items()}
        names = sorted(filter(scores.__getitem__, scores), key=scores.__getitem__, reverse=True)
        numeric = [name for name in names if candidates[name].dtype != object]
        if not names:
            return
        column = candidates[names[0]]
        rows = rows[is_missing(column[rows]) | ~pd.Series(column[rows]).duplicated().to_numpy()]
        is_measurement = names[0] in sample.measurements.names and not has_equal_sizes(column)
        if is_measurement and len(numeric) > _MAX_NUMERIC_COLUMNS:
            return
        yield names[0], scores[names[0]] >= MIN_CORRELATION
        candidates = {name: candidates[name] for name in names[1:]}


def _estimate_size(column: ValueArray, rows: IntArray, sample: _Sample) -> float:
    """Return the size of the average row's group in the whole table; 0 if groups are too few."""
    sizes = np.bincount(encode_groups(column[rows]) + 1)[1:]
    if len(sizes) < _MIN_GROUPS or sizes.sum() <= len(rows) / 4:
        return 0
    size = 1 + (sizes * (sizes - 1)).sum() / sizes.sum() / sample.fraction
    is_dominated = sizes.max() > sizes.sum() / 4
    return (
        0 if is_dominated or (size > _MAX_SMALL_SIZE and len(sizes) < _MIN_LARGE_GROUPS) else size
    )


def _score_grouping(
    name: str, column: ValueArray, rows: IntArray, sample: _Sample, alpha: float
) -> float:
    """Return the intraclass correlation; a small value if only labels are shared; or else 0."""
    if (size := _estimate_size(column, rows, sample)) <= 1:
        return 0
    rows = rows[~is_missing(column[rows])]
    codes, labels = encode_groups(column[rows]), sample.rows.labels[rows]
    if size > _MAX_SMALL_SIZE:
        terms = encode_terms(labels)[:, 1:2]  # the second class, or the quantity
        shared = analyze_variance(terms, codes, np.zeros_like(codes), np.zeros_like(terms))
        if not shared.correlation >= _MIN_LABEL_CORRELATION:
            return 0
    sharing = sample.measurements.test(column, rows, name)
    if sharing.p_value < alpha and sharing.correlation >= MIN_CORRELATION:
        return sharing.correlation
    if size > 3 * _MAX_SMALL_SIZE or compute_label_p_value(column[rows], labels) >= alpha:
        return 0
    # In a score that predicts the label, adjacent values share labels too.
    group_labels = labels[np.unique(codes, return_index=True)[1]]
    is_graded = (group_labels[1:] != group_labels[:-1]).mean() < 0.5 * np.mean(
        group_labels != group_labels[:, None]
    )
    is_score = column.dtype != object and is_graded and not has_equal_sizes(column[rows])
    return 0 if is_score else MIN_CORRELATION / 2


def _find_stem_patterns(tokens: Mapping[str, TextArray], sample: _Sample) -> list[str]:
    """Return the patterns whose form alone suggests a subject: a dialect's, or before a counter."""
    ids, rows = sample.rows.subjects, np.flatnonzero(~pd.Series(sample.rows.subjects).duplicated())
    for pattern in _DIALECT_PATTERNS:
        stems = extract_pattern(ids[rows], pattern)
        if _MIN_GROUPS <= count_distinct(stems) < (stems != "").sum():
            return [pattern]
    for pattern, stems in tokens.items():
        is_numbered = all(any(map(str.isdigit, stem)) for stem in stems[:100])
        if is_numbered and 1 < (size := _estimate_size(stems, rows, sample)) <= _MAX_SMALL_SIZE:
            counters = {text.removeprefix(stem) for text, stem in zip(ids, stems, strict=True)}
            if len(counters) <= max(3, min(3 * size, len(rows) / 4)):  # it restarts for each stem
                return [pattern]
    return []


def _build_stem_error(ids: TextArray, column: str, pattern: str) -> StudyError:
    stems = extract_pattern(ids, pattern)
    stems = np.where(stems == "", ids, stems)
    first, second, *_ = ids[stems == stems[is_repeated(stems)][0]]
    by_stem, by_id = Suggestion("subject", f"{column}={pattern}"), Suggestion("subject", column)
    return StudyError(
        f"Ids such as {first!r} and {second!r} share a stem, so they may belong to one subject, "
        "whose rows must stay on one side of every split.",
        t"If so ({count_distinct(stems):,} subjects), set {by_stem}. If each id is a different "
        t"subject, set {by_id}.",
    )
