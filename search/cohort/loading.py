"""Load the cohort of a study's data section, and copy its tables so that it can be reloaded."""

import filecmp
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from search.cohort import summary
from search.cohort.columns import BoolArray, TextArray, ValueArray
from search.cohort.dialects.base import RowAnnotation
from search.cohort.joins.assembly import AssembledTables, assemble_tables
from search.cohort.joins.ids import count_distinct, is_repeated
from search.cohort.joins.rows import (
    IdentifiedRows,
    KeyColumns,
    compute_annual_change,
    identify_rows,
)
from search.cohort.joins.small_groups import SmallGroups, find_small_groups
from search.cohort.joins.subjects import (
    find_pairs_sharing_code,
    has_kinship_code,
    merge_linked_groups,
)
from search.cohort.missing_codes import resolve_missing_codes
from search.cohort.model import Cohort, ExclusionLog, Role
from search.cohort.names.inference import InferredRole, is_age
from search.cohort.names.regions import HEAD_SIZE_COLUMN
from search.cohort.readers.files import expand_table_patterns, find_matching_paths
from search.cohort.readers.freesurfer import find_stats_files, find_subject_directories
from search.cohort.readers.typed import convert_to_arrow_table
from search.cohort.roles.assignment import RoleAssignment, assign_roles, review_roles
from search.cohort.roles.features import (
    CovariateColumns,
    read_descriptive_columns,
    read_head_size,
    read_valid_columns,
)
from search.cohort.roles.rows import (
    PROGRESSED,
    check_no_shared_scans,
    infer_visits_option,
    select_rows,
)
from search.cohort.targets import LABEL_HANDLERS, get_target_type
from search.cohort.targets.classification import decode_class_names
from search.cohort.targets.regression import infer_continuous
from search.cohort.validation.data_quality import (
    check_id_alignment,
    describe_suspected_categories,
    flag_implausible_scans,
    flag_outlier_cells,
)
from search.cohort.validation.duplicates import find_duplicate_subjects
from search.cohort.validation.sites import SOURCE_FILE, describe_mixed_field_strengths
from search.config.data import DataConfig, KeyConfig
from search.config.messages import format_count


def load_cohort(
    data: DataConfig, tasks: Sequence[Sequence[str]] | None = None, positive: str | None = None
) -> Cohort:
    """Read, join and validate the tables. `tasks` and `positive` define the label's contrasts."""
    log = ExclusionLog()
    data = data.model_copy(update={"tables": expand_table_patterns(data.tables)})
    assembly = assemble_tables(data, log)
    table, stated_data, stated_tasks = assembly.joined.table, data, tasks
    codes = assembly.get_label_codes(data.label)
    data, tasks = decode_class_names(data, tasks, codes)
    data = data.model_copy(update={"visits": data.visits or infer_visits_option(assembly, data)})
    matched = table.is_matched(table.row_indices)
    history, keys = identify_rows(assembly, data, matched, for_prediction=False)
    label = keys.label or data.label
    covariates = CovariateColumns.from_config(data, table, label)
    tables = list(table.row_indices)
    identified = history.table.is_matched(tables) & (history.subjects != "")
    usable = identified & ((history.labels != "") | bool(data.follow_up))
    groups = find_small_groups(history.take(usable), data, keys) if usable.any() else SmallGroups()
    if groups.subject:
        data = stated_data.model_copy(update={"subject": KeyConfig(column=groups.subject)})
        return load_cohort(data, stated_tasks, positive)
    if groups.kinship_columns:
        data = data.model_copy(update={"family": groups.kinship_columns})
    roles = assign_roles(assembly, data, keys, covariates)
    _check_id_columns(history.take(identified), data, keys, roles)
    history, data = resolve_missing_codes(
        history, data, roles.features.columns, covariates.purposes, any(tasks or ()), log
    )
    rows = select_rows(history, assembly, data, keys, tables, roles.features.primary, log)
    continuous = infer_continuous(rows, data, label, any(tasks or ()) or positive is not None)
    data = data.model_copy(update={"continuous": continuous})
    target_type = get_target_type(data)
    handler = LABEL_HANDLERS[target_type]
    rows = replace(rows, labels=handler.read_labels(rows, label))
    classes = handler.find_classes(rows.labels, data)
    contrasts = handler.build_contrasts(rows, classes, data, tasks)
    roles, values, kinship_codes, sites, site_keys = review_roles(roles, rows, data, contrasts, log)
    check_no_shared_scans(rows, roles.features.primary)

    descriptive = read_descriptive_columns(rows.table, data, label)
    age_names = [name for name in table.columns if name != label and is_age(name)]
    ages = read_valid_columns(age_names[:1], rows.table.read_numbers)
    # With the features first and in order, selecting them from `frame` makes no copy.
    others = {name: column for name, column in (descriptive | ages).items() if name not in values}
    columns = values | others | covariates.read_values(rows.table)
    frame = summary.build_value_table(columns)
    numbers = frame.iloc[:, : sum(column.dtype != object for column in values.values())]
    nuisance = [
        name for name in covariates.purposes if name not in values and columns[name].dtype != object
    ]
    model_inputs = frame[[*numbers.columns, *nuisance]] if nuisance else numbers
    kinship_groups = _build_kinship_groups(rows.subjects, kinship_codes, log)
    duplicates = find_duplicate_subjects(rows.subjects, kinship_groups, frame, list(values))
    files = assembly.get_annotations(RowAnnotation.FILE, rows.table)
    if count_distinct(files) > 1:
        sites[SOURCE_FILE] = files

    label_notices = _describe_absent_labels(assembly, data, label, log)
    referenced = [*covariates.purposes, *data.where]
    log.notices += [
        *label_notices,
        *_describe_columns(rows, roles, columns),
        *_describe_imputation(frame[roles.features.primary]),
        *_describe_repeated_subjects(rows, keys),
        *duplicates.notices,
        *describe_mixed_field_strengths(sites, covariates.purposes),
        *summary.describe_unused_tables(assembly.sources, table, roles, referenced),
    ]
    flags = _flag_rows(rows, values, model_inputs, assembly, log) | duplicates.flags
    confounds_only = covariates.build_confounds_only_set(data.features)
    sets = {name: tuple(members) for name, members in roles.features.sets.items()}
    set_options = {
        name: covariates.sets.get(name, options) for name, options in roles.features.options.items()
    }
    resolved = {
        "tables": assembly.tables,
        "label": label,
        "possible_sites": site_keys or data.possible_sites,
        "time": keys.time,
        "features": set_options | confounds_only,
        "site": covariates.site,
        "head_size": covariates.head_size or False,
        "confounds": covariates.confounds,
        "describe": tuple(descriptive),
    } | _resolve_key_options(assembly, data, keys, rows)
    return Cohort(
        target_type=target_type,
        data=data.model_copy(update=resolved),
        table=frame,
        ids=rows.ids,
        subjects=duplicates.subjects,
        groups=merge_linked_groups(kinship_groups, duplicates.pairs),
        labels=rows.labels,
        classes=classes,
        feature_sets=sets | dict.fromkeys(confounds_only, covariates.confounds_only_columns),
        regions={name: region for name in values if (region := table.get_region(name))},
        site=covariates.site,
        head_size=covariates.head_size,
        confounds=covariates.confounds,
        descriptive_columns=tuple(descriptive),
        annual_change=_compute_annual_change(history, rows, keys, descriptive),
        sources=summary.build_source_table(assembly.sources, table, matched),
        columns=summary.build_column_table(log, table, roles.by_column),
        excluded_rows=summary.build_excluded_rows(log),
        flagged_rows=summary.build_flagged_rows(rows.ids, flags),
        notices=tuple(dict.fromkeys(log.notices)),
        synthetic=summary.is_synthetic(rows.table),
        has_ids=keys.has_ids,
        input_headers=(*log.headers[:1], *(name for name in log.headers[1:] if name in frame)),
        explicit_features=roles.features.explicit,
        label_notices=tuple(label_notices),
        inferred_age_columns=tuple(ages),
        possible_sites=sites,
        label_codes=codes,
        kinship_codes=kinship_codes,
    )


def _resolve_key_options(
    assembly: AssembledTables, data: DataConfig, keys: KeyColumns, rows: IdentifiedRows
) -> dict:
    """Return the inferred `id` and `subject`, where stating them gives the same cohort."""
    resolved: dict = {}
    identifiers = assembly.joined.identifiers
    if data.id is None and len(assembly.sources) == 1 and identifiers:
        resolved["id"] = identifiers[0].keys
    if keys.subject_identifier and set(rows.subjects) <= set(keys.subject_identifier.values):
        resolved["subject"] = keys.subject_identifier.keys[0]
    return resolved


def _check_id_columns(
    rows: IdentifiedRows, data: DataConfig, keys: KeyColumns, roles: RoleAssignment
) -> None:
    if len(rows) == 0:
        return
    ids = {*roles.find_columns(Role.ID), *roles.find_columns(Role.SUBJECT)}
    others = (Role.LABEL, Role.SITE, Role.KINSHIP_GROUP, Role.CONFOUND, Role.HEAD_SIZE)
    ignored = {name for role in others for name in roles.find_columns(role)}
    ignored.update(rows.table.column_index.require_columns(data.exclude, "`exclude` (--exclude)"))
    check_id_alignment(rows.table, ids & keys.id_columns, ignored)


def _build_kinship_groups(
    subjects: TextArray, kinship_codes: Mapping[str, TextArray], log: ExclusionLog
) -> TextArray:
    """Return each row's group, after merging the subjects that share a code in any column."""
    groups = subjects
    for name, codes in kinship_codes.items():
        n_before = count_distinct(groups)
        pairs = find_pairs_sharing_code(codes, has_kinship_code(codes))
        groups = merge_linked_groups(groups, pairs)
        if (n_groups := count_distinct(groups)) < n_before:
            log.notices.append(
                f"Subjects who share a value of {name!r} stay on one side of every split, as "
                f"relatives must: {format_count(n_groups, 'group')}. If it identifies the subject, "
                "set `subject` (--subject); if it is neither, set `family: []`."
            )
    return groups


def _flag_rows(
    rows: IdentifiedRows,
    values: Mapping[str, ValueArray],
    numbers: pd.DataFrame,
    assembly: AssembledTables,
    log: ExclusionLog,
) -> dict[str, BoolArray]:
    """Return a row mask for each reason to flag a scan, and add notices to `log`."""
    table = rows.table
    regions = {name: region for name in values if (region := table.get_region(name))}
    present = [HEAD_SIZE_COLUMN] if regions and HEAD_SIZE_COLUMN in table.columns else []
    head_sizes = read_valid_columns(present, lambda name: read_head_size(table, name))
    head_size = head_sizes.get(HEAD_SIZE_COLUMN)
    if present and head_size is None and len(table.columns[HEAD_SIZE_COLUMN]) > 1:
        log.notices.append(
            "The tables disagree on some head sizes (eTIV), so they may hold different scans."
        )
    flags, notices = flag_outlier_cells(table, numbers)
    log.notices += notices
    flags |= flag_implausible_scans(values, regions, head_size)
    cortical = (name for name, region in regions.items() if region.cortical)
    if incomplete := [name for name in cortical if np.isnan(values[name]).any()]:
        absent = np.any([table.read_unchecked_numbers(name) == 0 for name in incomplete], axis=0)
        flags["a cortical region is absent (written as 0)"] = absent
    warnings = assembly.get_annotations(RowAnnotation.WARNING, table)
    return flags | {warning: warnings == warning for warning in pd.unique(warnings) if warning}


def _describe_absent_labels(
    assembly: AssembledTables, data: DataConfig, label: str, log: ExclusionLog
) -> list[str]:
    """Return notices that may explain why a class is absent."""
    table = assembly.joined.table
    if not data.follow_up:
        matched = table.take(table.is_matched(table.row_indices))
        return describe_suspected_categories(matched, [label], ("NA", "None"))
    if n_rows := sum(reason == PROGRESSED for _, _, reason in log.rows):
        return [
            f"{format_count(n_rows, 'row')} of normal subjects who became impaired are excluded. "
            "follow_up: {normal_converters: true} labels them cCN."
        ]
    return []


def _describe_columns(
    rows: IdentifiedRows, roles: RoleAssignment, columns: Mapping[str, ValueArray]
) -> list[str]:
    table = rows.table
    # A text column may be constant only because its `None` was read as missing.
    constant = [name for name, role in roles.by_column.items() if role.reason == "constant"]
    values = table.read_columns(constant) | dict(columns)
    text = [name for name, column in values.items() if column.dtype == object]
    notices = describe_suspected_categories(table, text, ["None"])
    used = {*columns, *roles.find_columns(Role.LABEL)}
    return notices + [
        f"{header!r} is read from {table.get_table_name(header)}. "
        f"That of {table.get_table_name(name)} is {name!r}."
        for name in table.find_by_role(InferredRole.NAME_COLLISION)
        if (header := table.columns[name][0].header) in used and not table.get_region(header)
    ]


def _describe_imputation(features: pd.DataFrame) -> list[str]:
    n_missing = np.count_nonzero(features.isna().to_numpy())
    return [f"{n_missing:,} missing values will be imputed inside each fold."] if n_missing else []


def _describe_repeated_subjects(rows: IdentifiedRows, keys: KeyColumns) -> list[str]:
    if not is_repeated(rows.subjects).any():
        return []
    identifier = keys.subject_identifier
    source = repr(identifier.display_name) if identifier else "their ids"
    return [
        f"The {len(rows):,} rows belong to {count_distinct(rows.subjects):,} subjects, by "
        f"{source}. A subject's rows stay on one side of every split."
    ]


def _compute_annual_change(
    history: IdentifiedRows,
    rows: IdentifiedRows,
    keys: KeyColumns,
    descriptive: Mapping[str, ValueArray],
) -> pd.DataFrame:
    """Return each subject's slopes per year, from all of their visits, with or without a scan."""
    if keys.time is None or keys.time.unit is None:
        return pd.DataFrame()
    history = history.take(pd.Index(history.subjects).isin(rows.subjects))
    names = [name for name in descriptive if descriptive[name].dtype != object and not is_age(name)]
    scores = pd.DataFrame(read_valid_columns(names, history.table.read_numbers))
    return compute_annual_change(scores, history.subjects, history.times)


def copy_tables(
    data: DataConfig, directory: Path, staging_directory: Path | None = None
) -> DataConfig:
    """Copy the tables into `directory`, and return a data section that reads the copies.

    If `staging_directory` is given, the copies are written there for the caller to move.
    """
    tables = expand_table_patterns(data.tables)
    # Tables that are already in `directory` keep their paths, and are never overwritten.
    used_paths = {table.path.resolve() for table in tables if table.path}
    copies = []
    for number, table in enumerate(tables, 1):
        if table.path and table.path.resolve().is_relative_to(directory.resolve()):
            copy = directory / table.path.resolve().relative_to(directory.resolve())
        else:
            name = table.path.name if table.path else f"table {number}.parquet"
            name = "subjects" if table.path and not table.path.exists() else name
            # Keep the file name, because the table's content may be inferred from it.
            copy = directory / name
            while copy.resolve() in used_paths:
                copy = copy.parent / f"table {number}" / name
            used_paths.add(copy.resolve())
            output_path = (staging_directory or directory) / copy.relative_to(directory)
            if table.path is None:
                _write_frame(table.frame, output_path)
            elif table.path.is_file():
                _copy_file(table.path, output_path)
            else:
                _copy_subject_directories(table.path, output_path)
        copies.append(table.model_copy(update={"path": copy, "frame": None}))
    return data.model_copy(update={"tables": tuple(copies)})


def _copy_file(path: Path, copy: Path) -> None:
    if copy.is_file() and filecmp.cmp(path, copy, shallow=False):
        return
    partial = _prepare_partial_path(copy)
    shutil.copyfile(path, partial)
    partial.replace(copy)


def _prepare_partial_path(copy: Path) -> Path:
    """Return a temporary path beside `copy`, so that an interrupted write leaves no table."""
    copy.parent.mkdir(parents=True, exist_ok=True)
    return copy.with_name(f".{copy.name}.partial")


def _copy_subject_directories(path: Path, copy: Path) -> None:
    directories = [match for match in find_matching_paths(path) if match.is_dir()]
    for subject in find_subject_directories(directories):
        target = copy if subject == path else copy / subject.name
        (target / "stats").mkdir(parents=True, exist_ok=True)
        for file in find_stats_files(subject):
            _copy_file(file, target / "stats" / file.name)


def _write_frame(frame: pd.DataFrame, copy: Path) -> None:
    import pyarrow.parquet  # slow to import, and rarely needed

    partial = _prepare_partial_path(copy)
    pyarrow.parquet.write_table(convert_to_arrow_table(frame), partial)
    partial.replace(copy)
