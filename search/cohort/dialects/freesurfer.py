"""The dialect of FreeSurfer's tables, including ENIGMA's and the longitudinal stream's."""

import re
from collections.abc import Collection
from dataclasses import replace

import numpy as np
import pandas as pd

from search.cohort.columns import (
    Column,
    build_text_column,
    cast_to_text,
    normalize_text,
    parse_text,
)
from search.cohort.dialects.base import Dialect, SourceTable
from search.cohort.joined_table import JoinedTable
from search.cohort.model import ExclusionLog
from search.cohort.names.inference import InferredRole
from search.cohort.names.regions import CORTICAL_REGIONS, recognize_region
from search.cohort.readers.freesurfer import (
    APARC_HEADER,
    ASEG_HEADER,
    is_freesurfer_id_header,
    is_segmentation_header,
)
from search.cohort.readers.raw_table import RawTable, check_table_shape

_LONGITUDINAL_INFIX = ".long."  # a longitudinal run is named <scan>.long.<template>
_TEMPLATE_COLUMN = "template"
_DESTRIEUX_PARCEL = re.compile(r"(G|S|G&S|Lat_Fis|Pole)[_.-][A-Za-z]")


class FreeSurferDialect(Dialect):
    """Tables from `aparcstats2table`, `asegstats2table` and ENIGMA's scripts."""

    def reshape(self, raw: RawTable, name: str, required_columns: Collection[str]) -> RawTable:
        """Undo the options `--transpose` and `--parcid-only`."""
        id_header = normalize_text(raw.headers[0])
        if not is_freesurfer_id_header(id_header):
            return raw
        ids = [normalize_text(c or "") for c in cast_to_text(raw.columns[0][:100]).to_pylist()]
        n_regions = sum(_is_bare_parcel(cell) or bool(recognize_region(cell)[1]) for cell in ids)
        if n_regions > len(ids) / 3:
            raw = _transpose_table(raw, name)
        headers = list(map(normalize_text, raw.headers))
        if aparc := APARC_HEADER.fullmatch(id_header):
            headers = [f"{aparc[1]}_{h}_{aparc[2]}" if _is_bare_parcel(h) else h for h in headers]
        elif (aseg := ASEG_HEADER.fullmatch(id_header)) and not is_segmentation_header(id_header):
            # The suffix keeps other statistics, such as mean intensity, from passing as volumes.
            headers = [f"{h}_{aseg[1]}" if recognize_region(h)[1] else h for h in headers]
        return replace(raw, headers=headers, format="FreeSurfer table")

    def prepare_source(self, source: SourceTable, log: ExclusionLog) -> SourceTable:
        headers = [columns[0].header.lower() for columns in source.table.columns.values()]
        if {"lhippo", "lthal"} <= {*headers} or any(
            h.endswith(("_thickavg", "_surfavg")) for h in headers
        ):
            source = replace(source, format="ENIGMA")
        if source.format.startswith(("FreeSurfer", "ENIGMA")):
            source = replace(source, is_imaging=True)
        return _drop_longitudinal_duplicates(source, log)

    def may_need_decoding(self, table: JoinedTable) -> bool:
        return is_freesurfer_id_header(next(iter(table.columns.values()))[0].header)


def _is_bare_parcel(header: str) -> bool:
    """Return whether `header` names a cortical parcel without a hemisphere or a measure."""
    return header.lower() in CORTICAL_REGIONS or bool(_DESTRIEUX_PARCEL.match(header))


def _transpose_table(raw: RawTable, name: str) -> RawTable:
    check_table_shape(name, len(raw.headers), len(raw.columns[0]))
    body = zip(*(cast_to_text(cells).to_pylist() for cells in raw.columns), strict=True)
    rows = [tuple(raw.headers), *body]
    headers = [row[0] or "" for row in rows]
    return replace(raw, headers=headers, columns=[build_text_column(row[1:]) for row in rows])


def _drop_longitudinal_duplicates(source: SourceTable, log: ExclusionLog) -> SourceTable:
    """Drop templates, and longitudinal runs of scans that also have a cross-sectional run.

    A template is built from all of a subject's scans, so it and its runs leak later visits.
    """
    table = source.table
    id_columns = table.find_by_role(InferredRole.ID, InferredRole.SUBJECT)[:5]
    for name in (*id_columns, next(iter(table.columns))):
        column = table.columns[name][0]
        if not column.is_numeric and _LONGITUDINAL_INFIX in "\n".join(
            ids := parse_text(column.cells)
        ):
            break
    else:
        return source
    parts = [row_id.partition(_LONGITUDINAL_INFIX) for row_id in ids]
    scans, infixes, templates = np.array(parts, object).T
    is_run = infixes != ""
    is_template = ~is_run & pd.Index(ids).isin(templates[is_run])
    is_duplicate = is_run & pd.Index(scans).isin(ids[~is_run & ~is_template])
    rows = table.row_indices[source.name]
    for excluded, reason in (
        (is_template, "a longitudinal template, not a scan"),
        (is_duplicate, "the cross-sectional run of this scan is used"),
    ):
        log.exclude_rows(source.name, ids[rows][excluded[rows]], reason)
    if is_duplicate.any():
        # Only the dropped runs named each scan's subject, so store that in a new column.
        by_scan = dict(zip(scans[is_run], templates[is_run], strict=True))
        cells = build_text_column(by_scan.get(scan, scan.partition("_ses-")[0]) for scan in scans)
        column = Column(source.name, _TEMPLATE_COLUMN, cells, inferred_role=InferredRole.SUBJECT)
        source = source.with_columns({**table.columns, _TEMPLATE_COLUMN: (column,)})
    source = replace(source, uses_later_scans=bool((is_run & ~is_duplicate).any()))
    return source.take(~(is_template | is_duplicate)[rows])
