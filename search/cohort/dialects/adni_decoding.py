"""Detect the layout of one ADNI table, and decode its headers and cells."""

import re
from collections.abc import Mapping
from enum import StrEnum
from functools import cache

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from search.cohort.columns import (
    BoolArray,
    Column,
    FloatArray,
    TextArray,
    build_text_column,
    cast_to_text,
    map_distinct,
    normalize_value,
)
from search.cohort.joined_table import JoinedTable
from search.cohort.model import ExclusionLog, Region
from search.cohort.names import regions
from search.cohort.names.inference import (
    InferredRole,
    infer_role,
    parse_visit_months,
    separate_words,
)

SUBJECT_COLUMN, VISIT_COLUMN, RATING_COLUMN = "RID", "VISCODE", "OVERALLQC"
OTHER_DEMENTIA = "other dementia"
STAGE_CODES = {"1": "CN", "2": "MCI", "3": "Dementia"}
_STAGES = STAGE_CODES | {"nl": "CN", "cn": "CN", "smc": "CN"}
_STAGES |= {"mci": "MCI", "emci": "MCI", "lmci": "MCI", "ad": "Dementia", "dementia": "Dementia"}
_DXCHANGE_STAGES = dict(zip("179248356", ["CN"] * 3 + ["MCI"] * 3 + ["Dementia"] * 3, strict=True))

_VISIT_CODE = re.compile(r"(4_)?(sc|scmri|bl|init|m\d\d+|y\d)|v\d\d", re.I)
_PHASE_RELATIVE_VISIT = re.compile(r"y\d+|4_m\d+|v(0[45]|[1-9]1)", re.I)
_ROLLOVER_VISITS = ("init", "4_init", "v06")  # the first visit of a subject from an earlier phase
_ADNI2_VISITS = {"v01": "sc", "v02": "sc", "v03": "bl", "v04": "m03", "v05": "m06"}
_ADNI2_VISITS |= {f"v{year}1": f"y{year}" for year in range(1, 10)}

_PTID = re.compile(r"\s*\d{3}_S_\d{4,5}\s*", re.I)
_THOUSANDS_SEPARATOR = re.compile(r"(?<=\d)[,' ](?=\d{3}$)|\.(?!000)(?=\d{3}$)")
_SIGNED_SCORE = re.compile(r"RAVLT_(learning|forgetting|perc).*|mPACC.*", re.I)  # may be -1 or -4
_REGION_CODE = re.compile(r"ST\d+(SV|CV|TA|TS|SA|HS)(_UCSF.*)?", re.I)
_TADPOLE_HEADER = re.compile(r"(.+?)_UCSFFS([XL])_.*", re.I)  # X: cross-sectional, L: longitudinal
_SUMMARY_VOLUMES = ("Ventricles", "Hippocampus", "WholeBrain", "Entorhinal", "Fusiform", "MidTemp")

# ADNI numbers each hemisphere's structures alphabetically; "-" is a number without a region.
_HEMISPHERE_STRUCTURES = """
    Accumbens-area Amygdala bankssts caudalanteriorcingulate caudalmiddlefrontal Caudate
    Cerebellum-Cortex Cerebellum-White-Matter - - choroid-plexus - cuneus entorhinal frontalpole
    fusiform - - Hippocampus Inf-Lat-Vent inferiorparietal inferiortemporal - isthmuscingulate
    lateraloccipital lateralorbitofrontal Lateral-Ventricle lingual medialorbitofrontal
    middletemporal non-WM-hypointensities Pallidum paracentral parahippocampal parsopercularis
    parsorbitalis parstriangularis pericalcarine postcentral posteriorcingulate precentral precuneus
    Putamen rostralanteriorcingulate rostralmiddlefrontal superiorfrontal superiorparietal
    superiortemporal supramarginal temporalpole Thalamus transversetemporal - - VentralDC vessel
    WM-hypointensities"""
_MIDLINE_NUMBERS = {
    1: "Brain-Stem", 2: "CC_Anterior", 3: "CC_Central", 4: "CC_Mid_Anterior", 5: "CC_Mid_Posterior",
    6: "CC_Posterior", 7: "CSF", 8: "5th-Ventricle", 9: "4th-Ventricle",
    68: "non-WM-hypointensities", 69: "Optic-Chiasm", 127: "3rd-Ventricle",
    128: "WM-hypointensities",
}  # fmt: skip


class AdniLayout(StrEnum):
    """A kind of ADNI table. The value is reported as the table's format."""

    SCANS = "ADNI scans"
    LONGITUDINAL = "ADNI longitudinal scans"
    TADPOLE = "TADPOLE"
    MERGE = "ADNIMERGE"
    DIAGNOSES = "ADNI diagnoses"
    OTHER = "ADNI table"


SCAN_LAYOUTS = (AdniLayout.SCANS, AdniLayout.LONGITUDINAL)


def recognize_region_code(header: str) -> regions.NamedRegion | None:
    """Return the standard name and region of a code such as `ST29SV`, or None."""
    if header[:2] not in ("ST", "st", "St"):
        return None
    return _build_region_codes().get(regions.normalize_name(header))


@cache
def _build_region_codes() -> dict[str, regions.NamedRegion]:
    codes = {f"st{n}sv": regions.name_segment(None, name) for n, name in _MIDLINE_NUMBERS.items()}
    for side, start, insula in (("left", 11, 129), ("right", 70, 130)):
        for number, name in (*enumerate(_HEMISPHERE_STRUCTURES.split(), start), (insula, "insula")):
            if name in regions.PAIRED_STRUCTURES:
                codes[f"st{number}sv"] = regions.name_segment(side, name)
            elif name in regions.CORTICAL_REGIONS:
                for suffix, measure in (("cv", "volume"), ("ta", "thickness"), ("sa", "area")):
                    codes[f"st{number}{suffix}"] = regions.name_parcel(side, name, measure)
    return codes | {"st10cv": (regions.HEAD_SIZE_COLUMN, None)}


def coalesce_text(table: JoinedTable, *names: str | None) -> TextArray:
    """Return each row's first non-missing value among those of `names` that exist."""
    values = np.full(len(table), "", object)
    for name in filter(None, map(table.column_index.find_column, filter(None, names))):
        values = np.where(values != "", values, table.read_raw_text(name))
    return values


def get_numbers(table: JoinedTable, name: str) -> FloatArray:
    """Return the column `name` as numbers, with NaN for text or if there is no such column."""
    resolved = table.column_index.find_column(name)
    return table.read_unchecked_numbers(resolved) if resolved else np.full(len(table), np.nan)


def restore_all_rows(table: JoinedTable) -> JoinedTable:
    """Undo every `take` on a table that has a single source."""
    column = next(iter(table.columns.values()))[0]
    rows = {column.table_name: np.arange(len(column.cells))}
    return JoinedTable.from_columns(table.columns, rows, table.missing_codes)


def assign_columns(table: JoinedTable, new: Mapping[str, TextArray | FloatArray]) -> JoinedTable:
    """Add or replace columns of a single-source table. Each array has shape (len(table),)."""
    columns, ((table_name, rows),) = dict(table.columns), table.row_indices.items()
    for name, values in new.items():
        is_text = values.dtype == object
        padded = np.full(len(restore_all_rows(table)), "" if is_text else np.nan, values.dtype)
        padded[rows] = values
        columns.pop(table.column_index.find_column(name) or "", None)
        cells = build_text_column(padded) if is_text else padded
        columns[name] = (Column(table_name, name, cells, inferred_role=infer_role(name)),)
    return table.with_columns(columns)


def find_visit_column(table: JoinedTable) -> str | None:
    """Return the name of the column of phase-specific visit codes, if there is one."""
    names = {separate_words(name.lower()): name for name in table.find_by_role(InferredRole.VISIT)}
    spellings = ("viscode", "viscode2", "viscode 2", "visit", "visit code", "visit id")
    return next(filter(None, map(names.get, spellings)), None)


def find_ptid_column(table: JoinedTable) -> str | None:
    """Return the name of the column of ids such as 002_S_0295, whose prefix is the site."""
    if name := table.column_index.find_column("PTID"):
        return name
    for name in table.find_by_role(InferredRole.SUBJECT, InferredRole.ID)[:5]:
        sample = cast_to_text(table.columns[name][0].cells[:50]).drop_null().to_numpy()
        if _matches_majority(_PTID, sample):
            return name
    return None


def _matches_majority(pattern: re.Pattern[str], values: TextArray) -> bool:
    return sum(pattern.fullmatch(value) is not None for value in values) > len(values) / 2


def detect_layout(table: JoinedTable, name: str) -> AdniLayout | None:
    """Return the layout of the table whose file is `name`, or None if it is not ADNI's."""
    if (visit_column := find_visit_column(table)) is None:
        return None
    find, name = table.column_index.find_column, name.upper()
    if not ((find(SUBJECT_COLUMN) or find("PTID")) and (find(VISIT_COLUMN) or find("VISCODE2"))):
        # The archive's "My Table" export has other headers, so it is detected from its values.
        visits = coalesce_text(table, visit_column)[:200]
        if not (find_ptid_column(table) and _matches_majority(_VISIT_CODE, visits)):
            return None
    headers = [columns[0].header for columns in table.columns.values()]
    if any(map(_TADPOLE_HEADER.fullmatch, headers)):
        return AdniLayout.TADPOLE
    if any(map(_REGION_CODE.fullmatch, headers)):
        is_longitudinal = _is_longitudinal(table, name, headers)
        return AdniLayout.LONGITUDINAL if is_longitudinal else AdniLayout.SCANS
    if find("DX_bl") or "ADNIMERGE" in name:
        return AdniLayout.MERGE
    has_marker = find("PHASE") or find("COLPROT") or find("VISCODE2") or "DXSUM" in name
    is_dxsum = find("DXCHANGE") or find("DXCURREN") or (find("DIAGNOSIS") and has_marker)
    if is_dxsum or (_has_adni_diagnosis(table) and find_ptid_column(table)):
        return AdniLayout.DIAGNOSES
    return AdniLayout.OTHER


def _has_adni_diagnosis(table: JoinedTable) -> bool:
    """Return whether there is a column DIAGNOSIS that a user has not recoded from 0."""
    return "DIAGNOSIS" in table.columns and 0 not in get_numbers(table, "DIAGNOSIS")


def _is_longitudinal(table: JoinedTable, name: str, headers: list[str]) -> bool:
    """Detect the longitudinal stream: it lists templates' scans, and has one eTIV per subject."""
    if "UCSFFSL" in name or any(re.fullmatch(r"BASETP\d+", header, re.I) for header in headers):
        return True
    scans = pd.DataFrame({"id": coalesce_text(table, find_ptid_column(table) or SUBJECT_COLUMN)})
    scans["visit"] = coalesce_text(table, "VISCODE2", find_visit_column(table))
    scans = scans.assign(size=get_numbers(table, regions.HEAD_SIZE_COLUMN)).query("size > 0")
    sizes = scans.drop_duplicates(["id", "visit"]).groupby("id")["size"].agg(["count", "nunique"])
    rescanned = sizes[sizes["count"] > 1]
    return len(rescanned) >= 3 and (rescanned["nunique"] == 1).mean() > 0.9


def decode_cells(
    table: JoinedTable, name: str, layout: AdniLayout, has_regions: bool, log: ExclusionLog
) -> JoinedTable:
    """Mask missing codes, and standardize the subject, visit, diagnosis and age. Keep every row.

    ADNIMERGE's summary volumes become regions unless the study `has_regions` already.
    """
    full = restore_all_rows(table)
    if layout is AdniLayout.TADPOLE:
        full = _select_cross_sectional_columns(full, name, log)
    full = _mask_missing_codes(full, layout)
    derived = _derive_standard_columns(full, layout)
    full = assign_columns(full, derived | {str(find_visit_column(full)): derived[VISIT_COLUMN]})
    if layout is AdniLayout.MERGE and not has_regions:
        columns = dict(full.columns)
        for volume in _SUMMARY_VOLUMES:
            if key := full.column_index.find_column(volume):
                region = Region(volume, None, "volume", cortical=False)
                columns[key] = (_assign_region(columns[key][0], region),)
        full = full.with_columns(columns)
    return full.take(table.row_indices[name])


def _select_cross_sectional_columns(
    table: JoinedTable, table_name: str, log: ExclusionLog
) -> JoinedTable:
    """Drop TADPOLE's longitudinal columns, and give the cross-sectional ones standard names."""
    columns = dict(table.columns)
    for match in filter(None, map(_TADPOLE_HEADER.fullmatch, table.columns)):
        name, code, stream = match.string, match[1], match[2]
        column = columns.pop(name)[0]
        if stream.upper() == "L":
            log.columns.append((table_name, name, "processed with the person's later scans"))
            continue
        if _REGION_CODE.fullmatch(code) or code.upper() == RATING_COLUMN:
            name, region = recognize_region_code(code) or (code, None)
            column = column._replace(inferred_role=None if region else infer_role(name))
            column = _assign_region(column, region) if region else column
        columns[name] = (column,)
    return table.with_columns(columns)


def _assign_region(column: Column, region: Region) -> Column:
    zero_is_missing = region.name not in regions.OPTIONAL_STRUCTURES
    return column._replace(region=region, is_imaging=True, zero_is_missing=zero_is_missing)


def _mask_missing_codes(table: JoinedTable, layout: AdniLayout) -> JoinedTable:
    """Mask -4 in every row, and -1 in ADNI1's rows and in tables of scans (never negative)."""
    phases = coalesce_text(table, "COLPROT", "PHASE")
    masks_minus_one = (map_distinct(str.upper, phases) == "ADNI1") | (layout in SCAN_LAYOUTS)
    arrow_mask = pa.array(masks_minus_one)
    minus_one, minus_four = (pa.array([code, f"{code}.0", f"{code},0"]) for code in ("-1", "-4"))

    def mask_column(column: Column) -> Column:
        cells = column.cells
        if _SIGNED_SCORE.fullmatch(column.header):
            return column
        if isinstance(cells, np.ndarray):
            is_code = (cells == -4) | (masks_minus_one & (cells == -1))
            return column._replace(cells=np.where(is_code, np.nan, cells))
        if column.header.upper().removesuffix("_BL") in ("ABETA", "TAU", "PTAU"):
            cells = pc.utf8_ltrim(cells, "<> ")  # clip a censored value to the assay's limit
        # Searching the bytes for a minus sign is much faster than comparing every cell.
        if any(b"-" in bytes(chunk.buffers()[2] or b"") for chunk in cells.chunks):
            is_minus_one = pc.and_(arrow_mask, pc.is_in(cells, minus_one))
            cells = pc.if_else(pc.or_(pc.is_in(cells, minus_four), is_minus_one), None, cells)
        return column._replace(cells=cells)

    masked = {name: tuple(map(mask_column, columns)) for name, columns in table.columns.items()}
    return table.with_columns(masked)


def _derive_standard_columns(
    table: JoinedTable, layout: AdniLayout
) -> dict[str, TextArray | FloatArray]:
    """Return the subject, visit and diagnosis in standard spellings, and the age at each visit."""
    find, is_merged = (
        table.column_index.find_column,
        layout in (AdniLayout.MERGE, AdniLayout.TADPOLE),
    )
    rids = map_distinct(_parse_rid, coalesce_text(table, SUBJECT_COLUMN, find_ptid_column(table)))
    visits = _derive_visits(table, rids)
    derived: dict[str, TextArray | FloatArray] = {SUBJECT_COLUMN: rids, VISIT_COLUMN: visits}
    if find("VISCODE2"):
        derived["VISCODE2"] = visits
    if is_merged and find("DX"):
        at_first_visit = np.where(visits == "bl", coalesce_text(table, "DX_bl"), "")
        current = coalesce_text(table, "DX")
        derived["DX"] = map_distinct(_parse_stage, np.where(current != "", current, at_first_visit))
    if is_merged and find("AGE"):
        years = get_numbers(table, "Years_bl")
        nominal_years = map_distinct(parse_visit_months, visits, float) / 12
        years = np.where(np.isnan(years), nominal_years, years)
        derived["AGE"] = (get_numbers(table, "AGE") + years).round(3)
    if layout is AdniLayout.DIAGNOSES or (layout is AdniLayout.TADPOLE and find("DXCHANGE")):
        names = ("DIAGNOSIS", *filter(find, ("DXCURREN", "DXCHANGE")))
        derived |= dict.fromkeys(names, _derive_diagnoses(table))
    elif layout in SCAN_LAYOUTS and _has_adni_diagnosis(table):
        # The scan may be in the screening row, and its diagnosis in the `bl` row.
        diagnoses = pd.Series(_derive_diagnoses(table), dtype=object).mask(lambda dx: dx == "")
        diagnoses = diagnoses.fillna(diagnoses.groupby([rids, visits]).transform("first"))
        derived["DIAGNOSIS"] = diagnoses.fillna("").to_numpy(object)
    return derived


def _parse_rid(subject_id: str) -> str:
    """Return the RID within a RID or PTID, without leading zeros or thousands separators."""
    if subject_id.isdecimal():
        return str(int(subject_id))
    return normalize_value(_THOUSANDS_SEPARATOR.sub("", subject_id.split("_")[-1]))


def _read_visit_codes(table: JoinedTable) -> TextArray:
    return map_distinct(str.lower, coalesce_text(table, "VISCODE2", find_visit_column(table)))


def find_screening_rows(table: JoinedTable) -> BoolArray:
    """Return a mask of the screening visits in a table that is not yet decoded."""
    codes = _read_visit_codes(table)
    return map_distinct(lambda code: "sc" in _ADNI2_VISITS.get(code, code), codes, bool)


def _standardize_visit(code: str) -> str:
    months = parse_visit_months(_ADNI2_VISITS.get(code, code).removeprefix("4_"))
    return "" if np.isnan(months) else f"m{months:02.0f}" if months else "bl"


def _derive_visits(table: JoinedTable, rids: TextArray) -> TextArray:
    """Return each row's visit as `bl` or `m<months>`, or "" if it cannot be determined.

    `y1`, `v11` and `4_m12` count from the start of a phase, so they are valid only for subjects
    who enrolled in that phase.
    """
    codes = _read_visit_codes(table)
    visits = map_distinct(_standardize_visit, codes)
    is_relative = map_distinct(lambda c: bool(_PHASE_RELATIVE_VISIT.fullmatch(c)), codes, bool)
    if is_relative.any():
        phase_codes = map_distinct(str.lower, coalesce_text(table, find_visit_column(table)))
        prefixes = map_distinct(lambda c: c[0] if c.startswith(("4_", "v")) else "", phase_codes)
        keys = pd.Index(rids + "_" + coalesce_text(table, "COLPROT", "PHASE") + prefixes)
        enrolled = keys.isin(keys[map_distinct(_standardize_visit, phase_codes) == "bl"])
        rolled_over = keys.isin(keys[pd.Index(phase_codes).isin(_ROLLOVER_VISITS)])
        visits[is_relative & (rolled_over | ~enrolled)] = ""
    return visits


def _parse_stage(diagnosis: str) -> str:
    """Return the current stage: `MCI to Dementia` is `Dementia`."""
    return _STAGES.get(normalize_value(diagnosis).rpartition(" to ")[2], diagnosis)


def _derive_diagnoses(table: JoinedTable) -> TextArray:
    stages = map_distinct(_parse_stage, coalesce_text(table, "DIAGNOSIS", "DXCURREN"))
    changes = coalesce_text(table, "DXCHANGE")
    changes = map_distinct(lambda code: _DXCHANGE_STAGES.get(normalize_value(code), code), changes)
    stages = np.where(stages != "", stages, changes)
    # ADNI1 flags a non-Alzheimer dementia in DXOTHDEM; later phases give the cause in DXDDUE.
    causes = map_distinct(normalize_value, coalesce_text(table, "DXDDUE"))
    flags = map_distinct(normalize_value, coalesce_text(table, "DXOTHDEM"))
    is_other = map_distinct(lambda cause: cause == "2" or "other" in cause, causes, bool)
    is_other |= (causes == "") & pd.Index(flags).isin(["1", "yes"])
    return np.where((stages == "Dementia") & is_other, OTHER_DEMENTIA, stages)
