"""The dialect of long-form tables, which have one row per scan and variable."""

import re
import unicodedata
from collections.abc import Collection
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow.compute as pc
from numpy.typing import NDArray

from search.cohort.columns import (
    CellArray,
    cast_to_text,
    is_number,
    is_number_like,
    map_distinct,
    normalize_text,
    parse_text,
    take_cells,
)
from search.cohort.dialects.atlases import infer_measure, parse_anatomy
from search.cohort.dialects.base import Dialect
from search.cohort.names.inference import InferredRole, infer_role, is_age, separate_words
from search.cohort.names.regions import SIDES, normalize_name, recognize_region
from search.cohort.readers.raw_table import RawTable, check_table_shape
from search.config.messages import StudyError

_MAX_COLUMNS = 40
_MIN_UNNAMED_VARIABLES = 12  # with fewer rows per id, unfamiliar keys may be repeated visits
_VARIABLE_HEADER = re.compile(
    r"(variable|measure(ment)?|feature|metric|parameter|analyte|assay|region|roi|struct(ure)?"
    r"|parcel)( ?name)?|name|key"
)
_VALUE_HEADER = re.compile(r"values?|val|result|measurement|npx")
_ATLAS_INDEX_HEADER = re.compile(r"(roi|parcel|region|seg)( ?(id|no|number|index))?")
_ID_ROLES = (InferredRole.SUBJECT, InferredRole.ID)
_TIME_ROLES = (InferredRole.VISIT, InferredRole.TIME)


class LongFormDialect(Dialect):
    """Pivots a long-form table to one row per scan."""

    applies_to_frames = False  # a model returns one prediction per input row

    def reshape(self, raw: RawTable, name: str, required_columns: Collection[str]) -> RawTable:
        # Columns are identified by their indices, because headers may repeat.
        headers = list(map(normalize_text, raw.headers))
        if len(headers) > _MAX_COLUMNS:
            return raw
        naming = _find_naming_columns(raw, headers)
        if not (naming or _has_many_rows_per_id(raw, headers)):
            return raw
        original = pd.DataFrame(dict(enumerate(map(parse_text, map(cast_to_text, raw.columns)))))
        filled = naming or list(original)
        is_header_row = original[filled[-1]] == headers[filled[-1]]
        original = original[(original[filled] != "").any(axis=1) & ~is_header_row]
        text = original.apply(lambda column: map_distinct(_normalize_cell, column.to_numpy(object)))
        required_names = set(map(normalize_name, required_columns))
        required = {i for i, h in enumerate(headers) if normalize_name(h) in required_names}
        keys, naming = _find_keys(text, headers, naming, required)
        if not keys:
            return raw
        variables = _number_groups(text, naming)
        scans = _number_groups(text, keys)
        n_scans, n_variables = int(scans.max()) + 1, int(variables.max()) + 1
        others = [index for index in range(len(headers)) if index not in naming]
        varying = [index for index in others if _varies_within(text[index], scans)]
        values = [i for i in varying if _is_numeric(text[i]) and not infer_role(headers[i])]
        n_cells = len(pd.unique(scans * n_variables + variables))
        is_dense = n_cells >= max(2 * n_scans, n_scans * n_variables / 4)
        if not (values and is_dense) or required & {*naming, *values}:
            return raw
        check_table_shape(name, n_scans, n_variables * len(values))
        _check_unique_values(text.drop_duplicates([*keys, *naming, *values]), keys, naming, name)
        dropped = [index for index in varying if index not in values]
        if conflicting := required.intersection(dropped):
            raise StudyError(
                f"{name} is in long form, but {headers[min(conflicting)]!r} differs between the "
                "rows of one scan. Correct it or, if they are visits, add a column `visit`."
            )

        wide: list[tuple[str, CellArray]] = [
            (headers[index], take_cells(raw.columns[index], _find_first_values(text[index], scans)))
            for index in others
            if index not in varying
        ]
        source_rows = np.full((n_variables, n_scans), -1)
        source_rows[variables, scans] = text.index
        stems = original[naming].iloc[np.unique(variables, return_index=True)[1]].to_numpy()
        for index in values:
            suffix = "" if _is_value_header(headers[index]) else headers[index]
            wide += [
                ("_".join(filter(None, (*stem, suffix))), take_cells(raw.columns[index], rows))
                for stem, rows in zip(stems, source_rows, strict=True)
            ]
        return replace(
            raw,
            format=f"{raw.format}, in long form",
            headers=[header for header, _ in wide],
            columns=[cells for _, cells in wide],
            skipped_columns=tuple((headers[i], "differs between a scan's rows") for i in dropped),
        )


def _is_value_header(header: str) -> bool:
    return _VALUE_HEADER.fullmatch(separate_words(header)) is not None


def _find_naming_columns(raw: RawTable, headers: list[str]) -> list[int]:
    """Return the indices of the columns that name a row's variable: side, region, measure."""
    has_value = any(map(_is_value_header, headers))
    has_measure = has_value or any(map(infer_measure, headers))
    atlas_indices, sides = [], []
    regions: list[int] = []
    measures: list[int] = []
    for index, (header, cells) in enumerate(zip(headers, raw.columns, strict=True)):
        if has_measure and _ATLAS_INDEX_HEADER.fullmatch(separate_words(header)):
            atlas_indices.append(index)
        role = infer_role(header)
        if isinstance(cells, np.ndarray) or role in (InferredRole.SUBJECT, InferredRole.SITE):
            continue
        sample = [value for value in pd.unique(parse_text(cells[:2000]))[:50] if value]
        if not sample or any(map(is_number, sample)):
            continue
        n_regions = sum(
            bool(recognize_region(v)[1] or parse_anatomy(v).is_anatomical) for v in sample
        )
        if sum(value.lower() in SIDES for value in sample) >= max(1, len(sample) - 1):
            if re.search(r"hemi|side|lateral", header, re.I):
                sides.append(index)
        elif n_regions > len(sample) / 2 and not re.search(r"[/\\]", sample[0]):
            regions.append(index)
        elif _VARIABLE_HEADER.fullmatch(separate_words(header)) and has_value:
            (measures if all(map(infer_measure, sample)) else regions).append(index)
    regions = regions or atlas_indices
    return [*sides[:1], *regions[:1], *measures[:1]] if regions or measures else []


def _has_many_rows_per_id(raw: RawTable, headers: list[str]) -> bool:
    return any(
        len(cells) >= _MIN_UNNAMED_VARIABLES * pc.count_distinct(cast_to_text(cells)).as_py() > 0
        for header, cells in zip(headers, raw.columns, strict=True)
        if infer_role(header) in _ID_ROLES
    )


def _find_keys(
    text: pd.DataFrame, headers: list[str], naming: list[int], required: set[int]
) -> tuple[list[int], list[int]]:
    """Return the columns that identify a scan (none if the table is not long), and a variable.

    A column that identifies only some scans is appended to `text`, empty for the other scans.
    """
    roles = list(map(infer_role, headers))
    variables = _number_groups(text, naming)
    others = [index for index in range(len(headers)) if index not in naming]
    candidates = [
        index
        for index in others
        if text[index].nunique() == 1
        or (text[index].duplicated().any() and _varies_within(text[index], variables))
    ]
    ids = [index for role in _ID_ROLES for index in candidates if roles[index] is role]
    if not (keys := ids[:1] or [index for index in others[:1] if index in candidates]):
        return [], naming
    keys += [index for index in candidates if index not in keys and roles[index] in _TIME_ROLES]
    candidates = [i for i in candidates if i not in keys and not _is_value_header(headers[i])]
    # A column along which the label or the age changes separates scans, not variables.
    scans = _number_groups(text, keys)
    scan_level = [i for i in others if i in required or is_age(headers[i])]
    is_one_scan = not any(_varies_within(text[index], scans) for index in scan_level)
    eligible = [i for i in candidates if is_one_scan and roles[i] in (None, InferredRole.ID)]
    if scans.max() < 2:  # too few scans to tell a key from a measurement by its repeats
        eligible = [i for i in eligible if not text[i].str.fullmatch(r"-?\d*[.,]\d+").any()]
    extended = _extend_naming_columns(text, scans, naming, eligible)
    extended = naming + sorted(extended[len(naming) :])  # independent of the values
    if not naming and (
        all(_is_numeric(text[index]) for index in extended)
        or _count_common_variables(text, scans, extended) < _MIN_UNNAMED_VARIABLES
        or text.duplicated([*keys, *extended]).any()
    ):
        return [], naming
    if not ids and text.duplicated([*keys, *extended]).any():
        return [], naming
    # Further ids and categories split only the scans that still hold a variable twice.
    categories = [i for i in candidates if i not in ids and not _is_numeric(text[i])]
    for index in (i for i in (*ids[1:], *categories) if i not in extended):
        is_duplicate = text.duplicated([*keys, *extended])
        if not is_duplicate.any():
            break
        if index in keys or text.duplicated([*keys, *extended, index]).equals(is_duplicate):
            continue
        has_duplicate = is_duplicate.groupby(_number_groups(text, keys)).transform("any")
        keys.append(text.shape[1])
        text[keys[-1]] = text[index].where(has_duplicate, "")
    return keys, extended


def _count_common_variables(text: pd.DataFrame, scans: NDArray[np.int64], naming: list[int]) -> int:
    """Return the number of variables, as named by `naming`, in over two thirds of the scans."""
    n_scans = pd.Series(scans).groupby(_number_groups(text, naming)).nunique()
    return int((3 * n_scans > 2 * (scans.max() + 1)).sum())


def _extend_naming_columns(
    text: pd.DataFrame, scans: NDArray[np.int64], naming: list[int], candidates: list[int]
) -> list[int]:
    """Greedily add the `candidates` that split a variable into several that most scans have."""
    while (
        candidates
        and pd.MultiIndex.from_arrays([scans, _number_groups(text, naming)]).has_duplicates
    ):
        counts = {i: _count_common_variables(text, scans, [*naming, i]) for i in candidates}
        best = max(counts, key=counts.__getitem__)
        if counts[best] <= _count_common_variables(text, scans, naming):
            break
        naming = [*naming, best]
    return naming


def _normalize_cell(cell: str) -> str:
    return unicodedata.normalize("NFKC", cell).casefold().rstrip(".")


def _number_groups(text: pd.DataFrame, columns: list[int]) -> NDArray[np.int64]:
    if not columns:
        return np.zeros(len(text), np.int64)
    return text.groupby(columns, sort=False).ngroup().to_numpy()


def _varies_within(column: pd.Series, groups: NDArray[np.int64]) -> bool:
    return bool((column.mask(column == "").groupby(groups).nunique() > 1).any())


def _is_numeric(column: pd.Series) -> bool:
    sample = column[column != ""].iloc[:200]
    return sum(map(is_number_like, sample)) > len(sample) / 2


def _find_first_values(column: pd.Series, scans: NDArray[np.int64]) -> NDArray[np.int64]:
    """Return each scan's first row with a value, as a label may be in only one of its rows."""
    rows = column.index[np.unique(scans, return_index=True)[1]].to_numpy(copy=True)
    present = np.flatnonzero(column != "")[::-1]
    rows[scans[present]] = column.index[present]
    return rows


def _check_unique_values(text: pd.DataFrame, keys: list[int], naming: list[int], name: str) -> None:
    if (is_duplicate := text.duplicated([*keys, *naming])).any():
        row = text[is_duplicate].iloc[0]
        raise StudyError(
            f"{name} is in long form, but has two rows with different values for "
            f"{' '.join(row[naming])!r} of {' '.join(row[keys])!r}. Delete the wrong row or, if "
            "they are visits, add a column `visit`."
        )
