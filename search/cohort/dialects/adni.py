"""The dialect of ADNI's downloads, which it reduces to one row per subject and visit."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from search.cohort.columns import BoolArray, FloatArray, TextArray, map_distinct
from search.cohort.dialects.adni_decoding import (
    OTHER_DEMENTIA,
    RATING_COLUMN,
    SCAN_LAYOUTS,
    STAGE_CODES,
    SUBJECT_COLUMN,
    VISIT_COLUMN,
    AdniLayout,
    assign_columns,
    coalesce_text,
    decode_cells,
    detect_layout,
    find_ptid_column,
    find_screening_rows,
    find_visit_column,
    get_numbers,
    recognize_region_code,
    restore_all_rows,
)
from search.cohort.dialects.base import (
    Dialect,
    RowAnnotation,
    SourceTable,
    StudyConventions,
    stack_sources,
)
from search.cohort.joined_table import JoinedTable, match_rows
from search.cohort.model import ExclusionLog
from search.cohort.names.inference import parse_visit_months
from search.cohort.names.regions import NamedRegion
from search.config.data import DataConfig

MARKER_COLUMNS = (SUBJECT_COLUMN, "PTID", VISIT_COLUMN, "VISCODE2", "DX_bl", "COLPROT", "PHASE")
_CONVENTIONS = StudyConventions(
    SUBJECT_COLUMN,
    VISIT_COLUMN,
    excluded_labels={OTHER_DEMENTIA: "dementia of another cause"},
    label_codes={"DIAGNOSIS": STAGE_CODES},
)
_TIME_INVARIANT_COLUMNS = ("PTGENDER", "PTDOB", "PTDOBYY", "PTEDUCAT", "APGEN1", "GENOTYPE")
_AGE_SOURCE_COLUMNS = ("PTDOB", "PTDOBYY", "entry_age")
_RATING_RANKS = {"pass": 0, "partial": 1, "": 2, "hippocampus only": 3, "fail": 4}


class AdniDialect(Dialect):
    """ADNIMERGE, TADPOLE, DXSUM, the UCSF FreeSurfer tables, and ADNI tables joined to them."""

    marker_columns = MARKER_COLUMNS
    subject_id_patterns = (r".*(\d{3}_S_\d{4,5}).*",)

    def recognize_header(self, header: str) -> NamedRegion | None:
        return recognize_region_code(header)

    def prepare_study(
        self, sources: list[SourceTable], data: DataConfig, log: ExclusionLog
    ) -> list[SourceTable]:
        layouts = [detect_layout(source.table, source.name) for source in sources]
        # Subject and visit columns alone are not enough evidence to apply ADNI's missing codes.
        if set(layouts) <= {None, AdniLayout.OTHER}:
            return sources
        tables = [source.table for source in sources]
        has_regions = any(table.get_region(name) for table in tables for name in table.columns)
        has_ratings = any(table.column_index.find_column(RATING_COLUMN) for table in tables)
        prepared: list[SourceTable] = []
        scan_sources: list[SourceTable] = []
        for source, layout in zip(sources, layouts, strict=True):
            if layout is not None:
                source = _decode_source(source, layout, has_regions, log)
                if source.table.column_index.find_column(RATING_COLUMN) or not has_ratings:
                    source = _annotate_ratings(source, data.quality)
            (scan_sources if layout in SCAN_LAYOUTS else prepared).append(source)
        if scan_sources:
            prepared.append(_select_best_scans(scan_sources, data, log))
        return _add_site_and_age(prepared)

    def decode_table(self, table: JoinedTable, name: str) -> JoinedTable:
        layout = detect_layout(table, name)
        if layout is None or layout is AdniLayout.OTHER:
            return table
        table = decode_cells(table, name, layout, has_regions=True, log=ExclusionLog())
        return _derive_site_and_age(table, [table], _find_absent_covariates([table]))

    def may_need_decoding(self, table: JoinedTable) -> bool:
        return find_visit_column(table) is not None


def _decode_source(
    source: SourceTable, layout: AdniLayout, has_regions: bool, log: ExclusionLog
) -> SourceTable:
    """Decode the cells and, except in a table of scans, keep one row per subject and visit."""
    is_screening = find_screening_rows(source.table)
    table = decode_cells(source.table, source.name, layout, has_regions, log)
    source = replace(
        source,
        format=layout.value,
        table=table,
        is_imaging=True,
        uses_later_scans=layout is AdniLayout.LONGITUDINAL,
        conventions=_CONVENTIONS,
    )
    if layout is AdniLayout.OTHER and (selected := _select_subject_rows(table)) is not None:
        dropped = (VISIT_COLUMN, "VISCODE2", find_visit_column(table), "visit")
        source = _exclude_rows(source, ~selected, "another row has this person", log)
        return source.with_columns({n: c for n, c in table.columns.items() if n not in dropped})
    keys = _get_visit_keys(table)
    has_no_visit = (keys["visit"] == "").to_numpy()
    source = _exclude_rows(source, has_no_visit, "not a study visit", log)
    if layout in SCAN_LAYOUTS:
        return source
    # Screening (`sc`) and `bl` are one visit. Prefer the row with a diagnosis, then that of `bl`.
    diagnoses = coalesce_text(table, "DX" if table.column_index.find_column("DX") else "DIAGNOSIS")
    ranks = pd.Series(2 * (diagnoses == "") + is_screening)
    superseded = ranks > ranks.groupby([keys["rid"], keys["visit"]]).transform("min")
    if layout is AdniLayout.DIAGNOSES:
        superseded |= keys.assign(diagnosis=diagnoses, rank=ranks).duplicated()
    excluded = superseded.to_numpy()[~has_no_visit]
    return _exclude_rows(source, excluded, "another row has this visit", log)


def _get_visit_keys(table: JoinedTable) -> pd.DataFrame:
    rids, visits = map(table.read_raw_text, (SUBJECT_COLUMN, VISIT_COLUMN))
    return pd.DataFrame({"rid": rids, "visit": visits})


def _get_visit_months(table: JoinedTable) -> FloatArray:
    return map_distinct(parse_visit_months, table.read_raw_text(VISIT_COLUMN), float)


def _exclude_rows(
    source: SourceTable, excluded: BoolArray, reason: str, log: ExclusionLog
) -> SourceTable:
    rids, visits = map(source.table.take(excluded).read_raw_text, (SUBJECT_COLUMN, VISIT_COLUMN))
    log.exclude_rows(source.name, (key.rstrip("_") for key in rids + "_" + visits), reason)
    return source.take(~excluded)


def _select_subject_rows(table: JoinedTable) -> BoolArray | None:
    """Return a mask of each subject's earliest most complete row, or None for a table of visits.

    ADNI collects demographics again when a subject enters a later phase.
    """
    rids = pd.Series(table.read_raw_text(SUBJECT_COLUMN))
    names = list(filter(table.column_index.find_column, _TIME_INVARIANT_COLUMNS))
    if rids.duplicated().any() and not (names and len(rids) < 2 * rids.nunique()):
        return None
    n_missing = sum((coalesce_text(table, name) == "" for name in names), np.zeros(len(table), int))
    order = np.lexsort((_get_visit_months(table), n_missing))
    return ~rids[order].duplicated().sort_index().to_numpy()


def _annotate_ratings(source: SourceTable, quality: str) -> SourceTable:
    """Mark rows whose rating fails the option `quality`, and flag those rated as partial."""
    ratings = map_distinct(str.lower, coalesce_text(restore_all_rows(source.table), RATING_COLUMN))

    def get_exclusion_reason(rating: str) -> str:
        failed = rating != "pass" if quality == "pass" else rating in ("fail", "hippocampus only")
        return f"quality rating: {rating or 'none'}" if failed and quality != "any" else ""

    warnings = np.where(ratings == "partial", "some regions failed ADNI's quality check", "")
    annotations = {
        RowAnnotation.EXCLUSION: map_distinct(get_exclusion_reason, ratings),
        RowAnnotation.WARNING: warnings.astype(object),
    }
    return replace(source, row_annotations=annotations)


def _select_best_scans(
    sources: Sequence[SourceTable], data: DataConfig, log: ExclusionLog
) -> SourceTable:
    """Stack the tables of scans, and keep the best scan of each subject and visit."""
    source = sources[0]
    if len(sources) > 1:
        source = stack_sources(sources)
        log.notices.append(
            "Several UCSF tables were stacked. They come from different FreeSurfer versions, "
            "whose measures differ."
        )
    table = source.table
    has_features = np.zeros(len(table), bool)
    for name in list(filter(table.get_region, table.columns))[:5]:
        has_features |= ~table.is_missing(name)
    n_failed_regions = np.zeros(len(table), int)
    for name in table.columns:
        if name.upper().endswith("QC") and name != RATING_COLUMN:
            n_failed_regions += map_distinct(str.lower, table.read_raw_text(name)) == "fail"
    ratings = coalesce_text(table, RATING_COLUMN)
    criteria = {  # in order of priority; the largest value is best
        "has_features": has_features,
        "matches_where": match_rows(table, data.where),
        "rating": -map_distinct(lambda rating: _RATING_RANKS.get(rating.lower(), 2), ratings, int),
        "failed_regions": -n_failed_regions,
        "run_date": _parse_dates(table, "RUNDATE"),
        "image_id": get_numbers(table, "IMAGEUID"),
    }
    scans = _get_visit_keys(table).assign(**criteria).sort_values(list(criteria), ascending=False)
    superseded = scans.duplicated(["rid", "visit"]).sort_index().to_numpy()
    return _exclude_rows(source, superseded, "a better or newer scan has this visit", log)


def _parse_dates(table: JoinedTable, *names: str) -> pd.DatetimeIndex:
    return pd.to_datetime(coalesce_text(table, *names), errors="coerce", format="mixed")


def _find_absent_covariates(tables: Sequence[JoinedTable]) -> list[str]:
    return [
        n for n in ("SITE", "AGE") if not any(table.column_index.find_column(n) for table in tables)
    ]


def _add_site_and_age(sources: list[SourceTable]) -> list[SourceTable]:
    """Add SITE and AGE, if no table has them, to the last table of visits: usually the scans.

    Tables without `columns` or `prefix` are preferred, as those options would drop or rename them.
    """
    adni = {index: source for index, source in enumerate(sources) if source.conventions}
    with_visits = [index for index in adni if VISIT_COLUMN in adni[index].table.columns]
    unfiltered = [i for i in with_visits if not (adni[i].options.columns or adni[i].options.prefix)]
    index = (unfiltered or with_visits)[-1]
    absent = _find_absent_covariates([source.table for source in sources])
    table = _derive_site_and_age(adni[index].table, [s.table for s in adni.values()], absent)
    sources = list(sources)
    if "AGE" in absent and "AGE" in table.columns:
        for position, source in enumerate(sources):
            has_age_source = any(map(source.table.column_index.find_column, _AGE_SOURCE_COLUMNS))
            sources[position] = replace(source, supplies_derived_column=has_age_source)
    sources[index] = replace(sources[index], table=table)
    return sources


def _derive_site_and_age(
    table: JoinedTable, lookup_tables: Sequence[JoinedTable], names: Collection[str]
) -> JoinedTable:
    """Add those of SITE and AGE that are in `names` and can be derived from `lookup_tables`."""
    if "SITE" in names:
        ptids = _look_up(table, lookup_tables, lambda t: coalesce_text(t, find_ptid_column(t)))
        sites = map_distinct(lambda ptid: ptid.split("_")[0] if "_" in ptid else "", ptids)
        if (sites != "").any():
            table = assign_columns(table, {"SITE": sites})
    if "AGE" in names and np.isfinite(ages := _compute_ages(table, lookup_tables)).any():
        table = assign_columns(table, {"AGE": ages})
    return table


def _compute_ages(table: JoinedTable, lookup_tables: Sequence[JoinedTable]) -> FloatArray:
    """Return each row's age in years, from the date of birth or else from the age at entry."""
    births = _look_up(table, lookup_tables, _read_birth_years)
    entry_ages = _look_up(table, lookup_tables, lambda other: coalesce_text(other, "entry_age"))
    ages = np.full(len(table), np.nan)
    if (births != "").any():
        dates = _parse_dates(table, "EXAMDATE", "VISDATE")
        visit_years = dates.year + (dates.day_of_year - 0.5) / 365.25
        ages = np.asarray(visit_years - pd.to_numeric(births, errors="coerce"), float)
    from_entry = pd.to_numeric(entry_ages, errors="coerce") + _get_visit_months(table) / 12
    return np.where(np.isnan(ages), from_entry, ages).round(2)


def _read_birth_years(table: JoinedTable) -> TextArray:
    """Return decimal years as text: the middle of the month of birth, or else of the year."""

    def extract_number(pattern: str, name: str) -> FloatArray:
        def parse_cell(cell: str) -> float:
            cell = re.sub(r"^(\d)\D(\d{3})$", r"\1\2", cell)  # a spreadsheet may write 1,926
            return float(match[1]) if (match := re.search(pattern, cell)) else np.nan

        return map_distinct(parse_cell, coalesce_text(table, name), float)

    year = np.fmin(extract_number(r"(\d{4})", "PTDOBYY"), extract_number(r"(\d{4})", "PTDOB"))
    month = np.fmin(get_numbers(table, "PTDOBMM"), extract_number(r"^(\d\d?)/\d{4}$", "PTDOB"))
    births = year + np.where(month > 0, month - 0.5, 6) / 12
    return np.where(np.isnan(births), "", births.astype(str)).astype(object)


def _look_up(
    table: JoinedTable,
    lookup_tables: Sequence[JoinedTable],
    read_values: Callable[[JoinedTable], TextArray],
) -> TextArray:
    """Return, for each row of `table`, its subject's last non-missing value in `lookup_tables`."""
    by_rid: dict[str, str] = {}
    for other in lookup_tables:
        values = read_values(other)
        if (present := values != "").any():
            by_rid |= zip(
                other.read_raw_text(SUBJECT_COLUMN)[present], values[present], strict=True
            )
    return map_distinct(lambda rid: by_rid.get(rid, ""), table.read_raw_text(SUBJECT_COLUMN))
