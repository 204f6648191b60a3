"""Check each table's ids against its values, before the tables are stacked and joined."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from search.cohort.columns import FloatArray, TextArray, ValueArray, build_text_column
from search.cohort.dialects.base import SourceTable, stack_sources
from search.cohort.joined_table import JoinedTable
from search.cohort.joins.ids import count_distinct, find_identifiers, find_text_columns, is_repeated
from search.cohort.joins.sharing import (
    ALPHA,
    MIN_CORRELATION,
    Measurements,
    Sharing,
    has_equal_sizes,
    sample_row_indices,
)
from search.cohort.model import ExclusionLog
from search.cohort.names.inference import InferredRole
from search.config.data import DataConfig
from search.config.messages import StudyError, Suggestion

_MIN_SUBJECT_CORRELATION = 0.4  # two rows of one subject are assumed to correlate this much


def _read_labels(table: JoinedTable, data: DataConfig) -> TextArray:
    label = table.column_index.find_column(data.label)
    return table.read_raw_text(label) if label else np.full(len(table), "", object)


def _test_ids(table: JoinedTable, ids: ValueArray, name: str, data: DataConfig) -> Sharing:
    rows = sample_row_indices(len(table))
    table, ignored = table.take(rows), table.column_index.match_any((data.label, *data.exclude))
    measurements = Measurements.from_table(table, _read_labels(table, data), ignored)
    return measurements.test(ids[rows], name=name)


def _rewrite_cells(
    source: SourceTable, names: Iterable[str], rewrite: Callable[[TextArray], TextArray]
) -> SourceTable:
    columns, rows = dict(source.table.columns), source.table.row_indices[source.name]
    for name in names:
        cells = np.full(len(columns[name][0].cells), "", object)
        cells[rows] = rewrite(source.table.read_raw_text(name))
        columns[name] = (columns[name][0]._replace(cells=build_text_column(cells)),)
    return source.with_columns(columns)


def _fill_down(ids: TextArray) -> TextArray:
    return ids[np.maximum.accumulate(np.where(ids == "", 0, np.arange(len(ids))))]


def fill_ids_down(
    source: SourceTable, data: DataConfig, lenient: bool, log: ExclusionLog
) -> SourceTable:
    """Apply the table option `fill_down`, inferring it if it is not set."""
    names, index = source.options.fill_down, source.table.column_index
    if names is None and (names := tuple(_infer_fill_down(source, data, lenient))):
        source = replace(source, options=source.options.model_copy(update={"fill_down": names}))
    names, option = names or (), f"`fill_down` of {source.name}"
    columns = index.match_any(names) if lenient else index.require_columns(names, option)
    log.notices += [
        f"Empty cells of {name!r} in {source.name} take the value above them (`fill_down`)."
        for name in columns
    ]
    return _rewrite_cells(source, columns, _fill_down) if columns else source


def _infer_fill_down(source: SourceTable, data: DataConfig, lenient: bool) -> Iterable[str]:
    """Yield the id columns that are written only in the first of each subject's rows."""
    table, stated = source.table, _find_stated_keys(source, data)
    named = table.find_by_role(InferredRole.SUBJECT, InferredRole.ID)[:20]
    leading = [n for n in find_text_columns(table)[:1] if n in table.get_leading_columns()]
    ignored = table.column_index.match_any((data.label, *data.exclude))
    for name in dict.fromkeys([*stated, *(n for n in named + leading if n not in ignored)]):
        ids = table.read_raw_text(name)
        if (n_empty := (ids == "").sum()) == 0 or count_distinct(ids) < max(
            5, (ids != "").sum() / 2
        ):
            continue
        # Beside a complete id, an empty cell means only that the row has no scan or sample.
        is_subject = table.get_inferred_role(name) is InferredRole.SUBJECT or name in stated
        others = find_identifiers(table, source.options.id, data, lenient)
        others = [other for other in others if (other.values != "").sum() > len(ids) - n_empty]
        if any(not is_subject or i.is_subject or is_repeated(i.values).any() for i in others):
            continue
        sharing = _test_ids(table, _fill_down(ids), name, data)
        if sharing.p_value < ALPHA and sharing.correlation >= MIN_CORRELATION:
            yield name
        elif name in named and name not in stated and 2 * n_empty >= len(ids) and not lenient:
            as_key = Suggestion("subject" if is_subject else "id", name)
            exclude = Suggestion("exclude", [*data.exclude, name])
            raise StudyError(
                f"The id column {name!r} of {source.name} is empty in {n_empty:,} of {len(ids):,} "
                "rows.",
                t"If they belong to the id above them, set the table option `fill_down: "
                t"[{name!r}]`. To leave them out, set {as_key}. If each row is a different "
                t"subject, list it under {exclude}.",
            )


def _find_stated_keys(source: SourceTable, data: DataConfig) -> list[str]:
    keys = (*(source.options.id or data.id or ()), *filter(None, [data.subject]))
    return list(filter(None, (source.table.column_index.find_column(key.column) for key in keys)))


def demote_scores(source: SourceTable, data: DataConfig) -> SourceTable:
    """Remove the subject role from scores, such as `ANIMALS`, that are only named like an id."""
    table, columns = source.table, dict(source.table.columns)
    stated = _find_stated_keys(source, data)
    names = [] if source.conventions else table.find_by_role(InferredRole.SUBJECT)[:20]
    for name in (name for name in names if name not in stated and name[-2:].lower() != "id"):
        numbers = table.read_unchecked_numbers(name)
        numbers = np.where(np.isfinite(numbers), numbers, np.nan)  # the hexadecimal id 5e1234
        if has_equal_sizes(numbers):
            continue
        ids = table.read_raw_text(name)
        if np.isfinite(numbers).sum() <= (ids != "").sum() / 2:
            continue
        sharing = _test_ids(table, numbers, name, data)
        is_refuted = sharing.upper_bound < MIN_CORRELATION and not sharing.p_value < ALPHA
        # A subject cannot have several values of another subject id that has more subjects.
        others = (table.read_raw_text(other) for other in names if other != name)
        is_crossed = any(
            count_distinct(other) > count_distinct(ids)
            and pd.Series(ids).groupby(other).nunique().gt(1).mean() > 0.25
            for other in others
        )
        if is_crossed or (is_refuted and not _is_numbering(numbers)):
            columns[name] = tuple(column._replace(inferred_role=None) for column in columns[name])
            source = source.with_columns(dict(columns))
    return source


def _is_numbering(numbers: FloatArray) -> bool:
    """Return whether `numbers` count from 1, 101 and so on, or are too sparse for chance ties."""
    distinct = np.unique(numbers[np.isfinite(numbers)])
    span = np.ptp(distinct) + 1
    return bool((span == len(distinct) and distinct[0] % 100 == 1) or span > 3 * len(distinct))


def separate_reused_ids(
    sources: Sequence[SourceTable], data: DataConfig, log: ExclusionLog
) -> list[SourceTable] | None:
    """Return tables with similar columns and overlapping ids as they should be stacked.

    They are stacked if they disagree on the label or the site of those ids; otherwise the result
    is None. Unless the rows of an id share their measurements, each table gets an `id_prefix`.
    """
    if any(source.options.id_prefix is not None for source in sources):
        return list(sources)
    identifiers = [find_identifiers(s.table, s.options.id, data, True) for s in sources]
    if not all(identifiers):
        return None
    table = stack_sources(sources).table
    ids = np.concatenate([first.values for first, *_ in identifiers])
    files = np.repeat(np.arange(len(sources)), [len(source.table) for source in sources])
    rows = np.flatnonzero(~pd.DataFrame({"id": ids, "file": files}).duplicated() & (ids != ""))
    rows = rows[pd.Series(ids[rows]).duplicated(keep=False)]
    table, ids = table.take(rows), ids[rows]
    sites = map(table.read_raw_text, table.find_by_role(InferredRole.SITE))
    if not any(
        pd.Series(values).replace("", None).groupby(ids).nunique().gt(1).mean() > 0.2
        for values in (_read_labels(table, data), *sites)
    ):
        return None
    sharing, name = _test_ids(table, ids, "", data), identifiers[0][0].display_name
    if sharing.p_value < ALPHA:
        return list(sources)
    overlap = f"{' and '.join(s.name for s in sources)} share {count_distinct(ids):,} ids"
    if sharing.upper_bound > _MIN_SUBJECT_CORRELATION:
        raise StudyError(
            f"{overlap} in {name!r}, such as {ids[0]!r}, with different labels or sites.",
            "If they are different subjects, give each table its own `id_prefix` in a study "
            f"file: {{path: {sources[0].name!r}, id_prefix: 'a:'}}. If they are the same "
            "subjects, set `id_prefix: ''`.",
        )
    log.notices.append(
        f"{overlap} but not their measurements, so they are different subjects, and each id is "
        "prefixed with its file's name. If they are the same, set the table option `id_prefix: ''`."
    )
    prefixes = (re.sub(r"\.\w+|\W+", "", source.name) + ":" for source in sources)
    return [
        prefix_ids(replace(s, options=s.options.model_copy(update={"id_prefix": prefix})), data)
        for s, prefix in zip(sources, prefixes, strict=True)
    ]


def prefix_ids(source: SourceTable, data: DataConfig) -> SourceTable:
    """Apply the table option `id_prefix` to each column that identifies rows or subjects."""
    if not (prefix := source.options.id_prefix):
        return source
    identifiers = find_identifiers(source.table, source.options.id, data, True)
    names = {source.table.column_index.find_column(i.keys[0].column) for i in identifiers}
    return _rewrite_cells(
        source, filter(None, names), lambda ids: np.where(ids == "", "", prefix + ids)
    )
