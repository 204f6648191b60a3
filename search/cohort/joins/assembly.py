"""Combine a study's source tables into one table, by stacking and joining them."""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from search.cohort.columns import Column, TextArray, build_text_column
from search.cohort.dialects.base import RowAnnotation, SourceTable, StudyConventions, stack_sources
from search.cohort.joined_table import JoinedTable
from search.cohort.joins.ids import (
    ID_OPTION,
    RowIdentifier,
    check_ids_not_rounded,
    find_identifiers,
    find_text_columns,
    normalize_ids,
)
from search.cohort.joins.matching import KeyedTable, join_tables
from search.cohort.joins.source_ids import (
    demote_scores,
    fill_ids_down,
    prefix_ids,
    separate_reused_ids,
)
from search.cohort.model import ExclusionLog
from search.cohort.names.inference import InferredRole
from search.cohort.names.regions import HEAD_SIZE_COLUMN, SIDES, normalize_name
from search.cohort.sources import read_sources
from search.config.data import DataConfig, KeyConfig, TableConfig
from search.config.messages import StudyError

_MIN_SHARED_COLUMNS = 0.8  # the fraction of columns that tables must share to be stacked
_HEMISPHERE_OR_TISSUE = re.compile(r"[lr]h?|left|right|v?([gw]m|csf)", re.I)
_ROW_KEY_ROLES = (
    InferredRole.SUBJECT, InferredRole.KINSHIP_GROUP, InferredRole.ID, InferredRole.VISIT,
    InferredRole.SYNTHETIC_MARKER,
)  # fmt: skip


@dataclass(frozen=True)
class AssembledTables:
    """The source tables, after stacking, and their outer join."""

    sources: Sequence[SourceTable]
    joined: KeyedTable
    tables: tuple[TableConfig, ...]  # with the inferred `fill_down` and `id_prefix`

    @property
    def conventions(self) -> StudyConventions | None:
        return next(filter(None, (source.conventions for source in self.sources)), None)

    def get_label_codes(self, label: str) -> Mapping[str, str]:
        """Return the numeric codes that a dialect decoded in the column `label`, with labels."""
        name = self.joined.table.column_index.find_column(label) or ""
        return self.conventions.label_codes.get(name, {}) if self.conventions else {}

    def get_annotations(self, kind: RowAnnotation, table: JoinedTable) -> TextArray:
        """Return, for each row of `table`, the annotation of the last source with one, or ""."""
        merged = np.full(len(table), "", object)
        for source in (source for source in self.sources if kind in source.row_annotations):
            annotations = source.get_annotations(kind, table)
            merged = np.where(annotations == "", merged, annotations)
        return merged


def assemble_tables(
    data: DataConfig, log: ExclusionLog, model_columns: Collection[str] | None = None
) -> AssembledTables:
    """Read, stack and join `data.tables`.

    With `model_columns`, the tables are input for a prediction, and may lack the id and the label.
    """
    lenient = model_columns is not None
    sources = [_add_table_label(s, data) for s in read_sources(data, log, model_columns or ())]
    # `columns` and `prefix` apply to a table's label too, if another table supplies the label.
    keep_label = not any(_supplies_label(source, data) for source in sources)
    sources = [_select_columns(source, data, keep_label, log) for source in sources]
    names = {id(source.options): source.name for source in sources}
    sources = [fill_ids_down(demote_scores(s, data), data, lenient, log) for s in sources]
    stacks = _group_stacked_sources([prefix_ids(s, data) for s in sources], data, lenient, log)
    options = {source.name: source.options for stack in stacks for source in stack}
    resolved = tuple(options.get(names.get(id(table), ""), table) for table in data.tables)
    sources = [stack_sources(stack) if len(stack) > 1 else stack[0] for stack in stacks]
    if not lenient:
        _check_id_and_label_exist(sources, data)
    # The label's table is joined first, so that ids do not depend on the order of `tables`.
    ordered = sorted(
        sources, key=lambda source: source.table.column_index.find_column(data.label) is None
    )
    tables = [_build_keyed_table(source, data, lenient, log) for source in ordered]
    joined = _join_all(tables, data.time.column if data.time else None, log)
    if len(tables) == 1 and joined.identifiers:
        check_ids_not_rounded(joined.identifiers[0])
    table = replace(joined.table, not_missing=data.not_missing)
    table = _resolve_name_collisions(table, any(source.conventions for source in sources), log)
    return AssembledTables(sources, replace(joined, table=table), resolved)


def _add_table_label(source: SourceTable, data: DataConfig) -> SourceTable:
    """Add a constant label column, if the table has the option `label`."""
    if (label := source.options.label) is None:
        return source
    if source.table.column_index.find_column(data.label):
        raise StudyError(
            f"{source.name} has both a column {data.label!r} and the table option `label`.",
            "Remove that option, or set the study's `label` to another name.",
        )
    columns = source.table.columns
    cells = build_text_column([label] * len(next(iter(columns.values()))[0].cells))
    return source.with_columns({**columns, data.label: (Column(source.name, data.label, cells),)})


def _supplies_label(source: SourceTable, data: DataConfig) -> bool:
    index, options = source.table.column_index, source.options
    if (label := index.find_column(data.label)) is None or options.prefix or options.label:
        return False
    return any(label in index.match_columns(pattern) for pattern in options.columns or [label])


def _select_columns(
    source: SourceTable, data: DataConfig, keep_label: bool, log: ExclusionLog
) -> SourceTable:
    """Apply the table options `columns` and `prefix`, except to columns that identify rows."""
    options, table, index = source.options, source.table, source.table.column_index
    if options.columns is None and options.prefix is None:
        return source
    keys = (*(options.id or data.id or ()), *filter(None, [data.subject, data.time]))
    exempt = {
        *(index.find_column(key.column) for key in keys),
        *table.find_by_role(*_ROW_KEY_ROLES),
    }
    label, first_name = index.find_column(data.label), next(iter(table.columns))
    if keep_label or options.label:
        exempt.add(label)
    if first_name != label and first_name in find_text_columns(table):
        exempt.add(first_name)
    requested = set(index.require_columns(options.columns or ["*"], f"`columns` of {source.name}"))
    if options.id:  # then no other row id is needed
        other_ids = {first_name, *table.find_by_role(InferredRole.ID)} - requested - {label}
        other_ids -= {*table.find_by_role(*set(_ROW_KEY_ROLES) - {InferredRole.ID})}
        exempt -= other_ids - {index.find_column(key.column) for key in keys}
    columns = {}
    for name, occurrences in table.columns.items():
        if name in exempt or (name in requested and not options.prefix):
            columns[name] = occurrences
        elif name in requested:
            columns[f"{options.prefix}{name}"] = tuple(
                column._replace(header=f"{options.prefix}{column.header}") for column in occurrences
            )
        else:
            log.columns.append((source.name, name, "not among the table's `columns`"))
    return source.with_columns(columns)


def _group_stacked_sources(
    sources: Sequence[SourceTable], data: DataConfig, lenient: bool, log: ExclusionLog
) -> list[list[SourceTable]]:
    """Group tables that have the same columns and different rows, such as one table per site."""
    groups: list[list[SourceTable]] = []
    for source in sources:
        if group := next((g for g in groups if _have_similar_columns(g[0], source)), None):
            group.append(source)
        else:
            groups.append([source])
    stacks = []
    for group in groups:
        if len(group) == 1 or _have_disjoint_ids(group, data, lenient):
            stacks.append(group)
        elif not lenient and (separated := separate_reused_ids(group, data, log)):
            stacks.append(separated)
        elif len({source.options.label for source in group}) > 1:
            stacks.append(group)
        else:
            stacks += [[source] for source in group]
    return stacks


def _have_similar_columns(first: SourceTable, second: SourceTable) -> bool:
    names = first.table.columns.keys(), second.table.columns.keys()
    # With one file per class, the patients' file often has columns that the controls' lacks.
    is_per_class = len({first.options.label, second.options.label} - {None}) == 2
    n_columns = min(map(len, names)) if is_per_class else len(names[0] | names[1])
    return len(names[0] & names[1]) >= _MIN_SHARED_COLUMNS * n_columns


def _have_disjoint_ids(sources: Sequence[SourceTable], data: DataConfig, lenient: bool) -> bool:
    keys: list[tuple[str, ...]] = []
    for source in sources:
        if identifiers := find_identifiers(source.table, source.options.id, data, lenient):
            visits = map(source.table.read_raw_text, source.table.find_by_role(InferredRole.VISIT))
            keys += set(zip(identifiers[0].values, *visits, strict=True))
    return len(set(keys)) == len(keys)


def _check_id_and_label_exist(sources: Sequence[SourceTable], data: DataConfig) -> None:
    columns = {name: c for source in sources for name, c in source.table.columns.items()}
    index = sources[0].table.with_columns(columns).column_index
    if not all(source.options.id for source in sources):
        for key in data.id or ():
            index.require_column(key.column, ID_OPTION)
    try:
        if not any(source.table.column_index.find_column(data.label) for source in sources):
            index.require_column(data.label, "`label` (--label)")
    except StudyError as error:
        paths = [table.path.name for table in data.tables if table.path]
        if len(paths) < 2:
            raise
        raise StudyError(
            str(error),
            "If there is one file per class, set each table's `label` in a study file: tables: "
            f"[{{path: {paths[0]!r}, label: CLASS}}, {{path: {paths[1]!r}, label: CLASS}}].",
        ) from None


def _build_keyed_table(
    source: SourceTable, data: DataConfig, lenient: bool, log: ExclusionLog
) -> KeyedTable:
    """Find the identifiers of `source`, and drop exact duplicates of rows."""
    table = source.table
    identifiers = find_identifiers(table, source.options.id, data, lenient)
    if source.conventions:
        name = source.conventions.subject_column
        keys, values = (KeyConfig(column=name),), table.read_raw_text(name)
        others = [replace(i, is_explicit=False) for i in identifiers if i.display_name != name]
        identifiers = [RowIdentifier(keys, values, is_explicit=True, is_subject=True), *others]
    if not identifiers:
        return KeyedTable(table, (), None)
    ids = identifiers[0].values
    ranks = rank_by_content(table, pd.factorize(normalize_ids(ids))[0])
    is_duplicate = pd.Series(ranks).duplicated().to_numpy() & (ids != "")
    log.exclude_rows(source.name, ids[is_duplicate], "an exact copy of another row")
    rows = np.flatnonzero(~is_duplicate)
    return KeyedTable(table.take(rows), [i.take(rows) for i in identifiers], ids[rows])


def rank_by_content(table: JoinedTable, groups: NDArray[np.int64]) -> NDArray[np.int64]:
    """Rank the rows by `groups`, then by their cells, so that the file's order has no effect.

    Only rows that are equal in every column, except row numbers, share a rank.
    """
    ranks = groups
    tied = np.flatnonzero(pd.Series(ranks).duplicated(keep=False))
    if len(tied) == 0:
        return ranks
    names = [n for n in table.columns if table.get_inferred_role(n) is not InferredRole.ROW_NUMBER]
    tied_rows = table.take(tied)
    # Regions come first, as one of them breaks nearly every tie.
    for name in sorted(names, key=lambda n: (table.get_region(n) is None, normalize_name(n))):
        cell_ranks = pd.factorize(normalize_ids(tied_rows.read_raw_text(name)), sort=True)[0]
        combined = ranks[tied] * len(tied) + cell_ranks
        if len(pd.unique(combined)) == len(pd.unique(ranks[tied])):
            continue
        refined = ranks * len(tied)
        refined[tied] = combined
        ranks = pd.factorize(refined, sort=True)[0]
        tied = tied[pd.Series(combined).duplicated(keep=False).to_numpy()]
        if len(tied) == 0:
            break
        tied_rows = table.take(tied)
    return ranks


def _join_all(tables: Sequence[KeyedTable], time: str | None, log: ExclusionLog) -> KeyedTable:
    """Join all tables. One that fails is retried later, as another may supply its kind of id."""
    joined, *pending = tables
    while pending:
        errors = []
        for index, table in enumerate(pending):
            try:
                joined = join_tables(joined, table, time, log)
            except StudyError as error:
                errors.append(error)
            else:
                del pending[index]
                break
        else:
            raise errors[0]
    return joined


def _resolve_name_collisions(
    table: JoinedTable, headers_are_reused: bool, log: ExclusionLog
) -> JoinedTable:
    """Rename the columns that share a standard name but are different variables.

    If two spellings of a region disagree, the table with the most regions keeps the standard name,
    and the other column gets its header. Columns with equal headers stay merged, and must agree
    where they are used, unless the tables' dialect is one in which `headers_are_reused`.
    """
    if all(len(occurrences) == 1 for occurrences in table.columns.values()):
        return table
    n_regions = Counter(c.table_name for group in table.columns.values() for c in group if c.region)
    key_roles = (InferredRole.SUBJECT, InferredRole.VISIT)
    columns: dict[str, tuple[Column, ...]] = {}
    for name, occurrences in table.columns.items():
        if prefixed := _prefix_by_file_name(table, name, occurrences):
            columns |= prefixed
            continue
        renamed: list[Column] = []
        if len(occurrences) > 1 and (occurrences[0].region or name == HEAD_SIZE_COLUMN):
            primary = max(occurrences, key=lambda column: n_regions[column.table_name])
            for column in occurrences:
                is_alias = normalize_name(column.header) != normalize_name(primary.header)
                if (headers_are_reused or is_alias) and table.columns_differ(primary, column):
                    renamed.append(column)
                    log.notices.append(
                        f"{column.header!r} of {column.table_name} and {primary.header!r} of "
                        f"{primary.table_name} both denote {name}, but their values differ. "
                        f"{name} is read from {primary.table_name}."
                    )
        elif headers_are_reused and occurrences[0].inferred_role not in key_roles:
            renamed = list(occurrences[1:])
        columns[name] = tuple(c for c in occurrences if not any(c is other for other in renamed))
        for column in renamed:
            new_name = column.header
            while new_name in columns or new_name in table.columns:
                new_name = f"{new_name} ({column.table_name})"
            role = InferredRole.NAME_COLLISION
            columns[new_name] = (
                column._replace(region=None, is_imaging=False, inferred_role=role),
            )
    return table.with_columns(columns)


def _prefix_by_file_name(
    table: JoinedTable, name: str, occurrences: Sequence[Column]
) -> dict[str, tuple[Column, ...]]:
    """Return columns such as `lh_CA1` and `rh_CA1` if there is one file per hemisphere or tissue.

    The prefix is the word in which the file names differ. The result is empty if there is none.
    """
    if len(occurrences) < 2 or not all(column.is_imaging for column in occurrences):
        return {}
    file_words = [set(re.split(r"[\W_]+", column.table_name)) for column in occurrences]
    distinctive = [words - set.intersection(*file_words) for words in file_words]
    prefixes = [words.pop() for words in distinctive if len(words) == 1]
    if (
        len(set(prefixes)) < len(occurrences)
        or not all(map(_HEMISPHERE_OR_TISSUE.fullmatch, prefixes))
        or not table.columns_differ(*occurrences[:2])
    ):
        return {}
    prefixed: dict[str, tuple[Column, ...]] = {}
    for prefix, column in zip(prefixes, occurrences, strict=True):
        if region := column.region:
            region = replace(region, side=region.side or SIDES.get(prefix.lower()))
        prefixed[f"{prefix}_{name}"] = (column._replace(region=region),)
    return {} if prefixed.keys() & table.columns.keys() else prefixed
