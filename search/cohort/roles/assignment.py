"""Assign one role, with a reason, to each column.

In order of precedence: the study's options, the join keys, the feature sets, and the role inferred
from the column's name. `review_roles` then inspects the values, and may exclude a feature that the
study did not list explicitly.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from search.cohort.columns import TextArray, ValueArray
from search.cohort.joined_table import JoinedTable
from search.cohort.joins.assembly import AssembledTables
from search.cohort.joins.ids import count_distinct, is_repeated
from search.cohort.joins.rows import IdentifiedRows, KeyColumns
from search.cohort.model import ExclusionLog, Role
from search.cohort.names.inference import (
    InferredRole,
    is_acquisition,
    is_age,
)
from search.cohort.roles.features import (
    CovariateColumns,
    ResolvedFeatureSets,
    read_category,
    read_features,
    read_valid_columns,
    resolve_feature_sets,
)
from search.cohort.validation.association import LabelContrast, find_informative_missingness
from search.cohort.validation.sites import SiteKey, find_sites, get_site_columns, read_site
from search.config.data import DataConfig
from search.config.messages import StudyError, format_count

_TIME_ROLES = (InferredRole.VISIT, InferredRole.TIME)


class ColumnRole(NamedTuple):
    role: Role
    reason: str


_FEATURE = ColumnRole(Role.FEATURE, "in a feature set")
_EXPLICIT = ColumnRole(Role.FEATURE, "named")


@dataclass(frozen=True)
class RoleAssignment:
    by_column: Mapping[str, ColumnRole]
    features: ResolvedFeatureSets

    def find_columns(self, role: Role) -> list[str]:
        return [name for name, assigned in self.by_column.items() if assigned.role is role]

    def reassign(self, changes: Mapping[str, ColumnRole]) -> RoleAssignment:
        """Return a copy with `changes` applied, and their columns removed from the feature sets."""
        if not changes:
            return self
        sets = {
            name: [column for column in columns if column not in changes]
            for name, columns in self.features.sets.items()
        }
        return RoleAssignment({**self.by_column, **changes}, replace(self.features, sets=sets))


class RoleReview(NamedTuple):
    roles: RoleAssignment
    feature_values: dict[str, ValueArray]
    kinship_codes: dict[str, TextArray]
    sites: dict[str, TextArray]  # whether or not they predict the label
    site_keys: tuple[SiteKey, ...]  # the resolved `possible_sites`


def assign_roles(
    assembly: AssembledTables, data: DataConfig, keys: KeyColumns, covariates: CovariateColumns
) -> RoleAssignment:
    """Assign roles from the study's options and the columns' names, without reading values."""
    table, label = assembly.joined.table, keys.label or data.label
    excluded = table.column_index.require_columns(data.exclude, "`exclude` (--exclude)")
    reserved = dict.fromkeys(excluded, ColumnRole(Role.UNUSED, "listed under `exclude`"))
    reserved |= _assign_key_roles(assembly, keys)
    reserved |= dict.fromkeys(covariates.all_confounds, ColumnRole(Role.CONFOUND, "a confound"))
    for name in covariates.all_head_sizes:
        reserved[name] = ColumnRole(Role.HEAD_SIZE, "the head size")
    if covariates.site:
        reserved[covariates.site] = ColumnRole(Role.SITE, "the site")
    for name in table.column_index.require_columns(data.family or (), "`family`"):
        reserved[name] = ColumnRole(Role.KINSHIP_GROUP, InferredRole.KINSHIP_GROUP.value)
    reserved[label] = ColumnRole(Role.LABEL, "the label")
    features = resolve_feature_sets(assembly, data, label, excluded, reserved)
    selected = set(features.columns)

    def assign_role(name: str) -> ColumnRole:
        if name in selected:
            return _EXPLICIT if name in features.explicit else _FEATURE
        if name in reserved:
            return reserved[name]
        if inferred := table.get_inferred_role(name):
            role = Role.SITE if inferred is InferredRole.SITE else Role.UNUSED
            return ColumnRole(role, inferred.value)
        if features.uses_imaging_sets and not table.columns[name][0].is_imaging:
            return ColumnRole(Role.UNUSED, "not a brain measure, and not named")
        return ColumnRole(Role.UNUSED, "in no feature set")

    return RoleAssignment({name: assign_role(name) for name in table.columns}, features)


def _assign_key_roles(assembly: AssembledTables, keys: KeyColumns) -> dict[str, ColumnRole]:
    ids = (key.column for identifier in assembly.joined.identifiers for key in identifier.keys)
    roles = dict.fromkeys(ids, ColumnRole(Role.ID, "an id"))
    if subject := keys.subject_identifier:
        roles[subject.keys[0].column] = ColumnRole(Role.SUBJECT, "names the person")
    # An age that serves as the time can still be a feature.
    if keys.time and not is_age(keys.time.column):
        roles[keys.time.column] = ColumnRole(Role.TIME, "the time of the visit")
    find = assembly.joined.table.column_index.find_column
    return {name: role for column, role in roles.items() if (name := find(column))}


def review_roles(
    roles: RoleAssignment,
    rows: IdentifiedRows,
    data: DataConfig,
    contrasts: Sequence[LabelContrast],
    log: ExclusionLog,
) -> RoleReview:
    """Read the features, and reassign unusable, site and leaking columns."""
    table, requested = rows.table, roles.features.requested
    values, unusable = read_features(table, roles.features.columns, roles.features.explicit)
    roles = roles.reassign({name: ColumnRole(Role.UNUSED, unusable[name]) for name in unusable})

    sites, site_keys = _read_known_sites(roles, table, data), data.possible_sites
    if site_keys is None:
        names, id_columns = _list_site_candidates(roles, rows, data)
        site_keys = tuple(find_sites(rows, names, id_columns, values, sites.values(), contrasts))
    for key in site_keys:
        name, sites[name] = read_site(table, key)
        columns = table.column_index.require_columns(get_site_columns(key), "`possible_sites`")
        columns = [column for column in columns if column not in roles.features.explicit]
        roles = roles.reassign(dict.fromkeys(columns, ColumnRole(Role.SITE, "a possible site")))
        log.notices.append(
            f"{name!r} is treated as a site or scanner (`possible_sites`). If it describes the "
            "subject, set `possible_sites: []`, or list its columns under `include` (--include) "
            "or `describe`."
        )

    features = {name: values[name] for name in roles.features.columns}
    leaking = find_informative_missingness(features, contrasts)
    kept = [name for name in leaking if name in requested]
    dropped = [name for name in leaking if name not in requested]
    leaking_role = ColumnRole(Role.UNUSED, "its blanks follow the label")
    roles = roles.reassign(dict.fromkeys(dropped, leaking_role))
    log.notices += [
        *_describe_missingness(dropped, "They are excluded, unless `include` lists them."),
        *_describe_missingness(kept, "They were requested, and may inflate the result."),
    ]
    _check_sets_not_empty(roles)
    kinship_columns = roles.find_columns(Role.KINSHIP_GROUP)
    return RoleReview(
        roles,
        {name: values[name] for name in roles.features.columns},
        {name: read_category(table, name) for name in kinship_columns},
        sites,
        site_keys,
    )


def _read_known_sites(
    roles: RoleAssignment, table: JoinedTable, data: DataConfig
) -> dict[str, TextArray]:
    """Return the site columns known by option or name, even if they are confounds or features."""
    names = [table.column_index.require_column(data.site, "`site` (--site)")] if data.site else []
    excluded = table.column_index.require_columns(data.exclude, "`exclude` (--exclude)")
    names += [name for name in table.find_by_role(InferredRole.SITE) if name not in excluded][:5]
    names += [name for name in roles.find_columns(Role.CONFOUND) if is_acquisition(name)]
    names = [name for name in names if roles.by_column[name].role is not Role.LABEL]
    sites = read_valid_columns(names, lambda name: read_category(table, name))
    max_sites = len(table) / 2
    return {name: site for name, site in sites.items() if 1 < count_distinct(site) <= max_sites}


def _list_site_candidates(
    roles: RoleAssignment, rows: IdentifiedRows, data: DataConfig
) -> tuple[list[str], list[str]]:
    """Return the columns that neither an option nor their name classifies, and the id columns."""
    table = rows.table
    inconclusive = [None, InferredRole.ID, InferredRole.OTHER_ID, InferredRole.QUALITY]
    inconclusive.append(InferredRole.SOFTWARE_METADATA)
    # With one row per subject, a wave or a year is only an acquisition batch.
    inconclusive += () if is_repeated(rows.subjects).any() else _TIME_ROLES
    declared = {
        *roles.features.requested,
        *table.column_index.require_columns(data.describe or (), "`describe`"),
        *table.column_index.require_columns(data.exclude, "`exclude` (--exclude)"),
    }
    names = [
        name
        for name, (first, *_) in table.columns.items()
        if roles.by_column[name].role in (Role.FEATURE, Role.UNUSED, Role.ID)
        and first.inferred_role in inconclusive
        and not (first.is_imaging or name in declared)
    ]
    ids = roles.find_columns(Role.SUBJECT) + roles.find_columns(Role.ID)
    return names, [name for name in ids if name not in declared][:3]


def _describe_missingness(names: Sequence[str], consequence: str) -> list[str]:
    if not names:
        return []
    listed = ", ".join(names[:12]) + (", ..." if len(names) > 12 else "")
    count = format_count(len(names), "column")
    return [f"Missing values are associated with the label in {count}: {listed}. {consequence}"]


def _check_sets_not_empty(roles: RoleAssignment) -> None:
    for name in (name for name, columns in roles.features.sets.items() if not columns):
        by_reason: dict[str, list[str]] = {}
        for column in roles.find_columns(Role.UNUSED) + roles.find_columns(Role.SITE):
            by_reason.setdefault(roles.by_column[column].reason, []).append(column)
        reasons = [f"{', '.join(names[:3])}: {reason}" for reason, names in by_reason.items()]
        raise StudyError(
            f"No column is left as a feature in the set {name!r} "
            f"({'; '.join(reasons) or 'there is none'}). Add a table of features, or list columns "
            "under `features` (--features) or `include` (--include)."
        )
