"""The fallback dialect: regional measures from any program or atlas, and radiomic features.

Every program spells regions differently, so familiar headers only locate a table's block of
measurements, which is then used whole. These columns keep their headers, because their units may
differ from FreeSurfer's.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, takewhile
from typing import Any, NamedTuple

import numpy as np

from search.cohort.dialects.base import Dialect, SourceTable
from search.cohort.joined_table import JoinedTable
from search.cohort.model import ExclusionLog, Region
from search.cohort.names.inference import InferredRole, is_subject_trait, separate_words
from search.cohort.names.regions import (
    CORTICAL_REGIONS,
    MIDLINE_STRUCTURES,
    PAIRED_STRUCTURES,
    SIDES,
    normalize_name,
    recognize_region,
)
from search.cohort.readers.freesurfer import is_freesurfer_id_header, is_segmentation_header
from search.config.data import DataConfig

type _ColumnUpdates = dict[str, dict[str, Any]]  # column name -> field of `Column` -> new value

_SUBCORTICAL = (
    r"(?<!para)(?<!para )hippoc|amygd|thalam|caudat|putam|pallid|accumb|ventric(le|ular)|cerebell"
    r"|vermis|br(ain)? ?stem|subicul|fimbria|molecular layer|nucleus|callos|plexus"
    r"|(white|gr[ae]y) ?matter|hypointens|ventral ?dc|\b(pons|medulla|scp|midbrain|csf)\b"
    r"|\b(ca ?[1-4]|hata|dg|hip|amy|cau|put|pal|acc|tha ?pro|lgn|vent?)\b"
)
_CORTICAL = (
    r"cortex|cortical|\bctx\b|gyr(us|i)\b|sulc|frontal|temporal|parietal|occipital|cingul|insula"
    r"|lobe\b|cerebr|calcarine|opercul|\b(\d+ ?networks|lh|rh)\b|" + "|".join(CORTICAL_REGIONS)
)
_NUMBERED_REGION = r"\b(roi|region|parcel|thickness|volume|schaefer|aal|glasser|brainnetome) ?\d"
_SUBCORTICAL_TERM = re.compile(_SUBCORTICAL)
_ANATOMICAL_TERM = re.compile(f"{_SUBCORTICAL}|{_CORTICAL}|{_NUMBERED_REGION}")
_QUALIFIER = re.compile(
    r"(sup|inf|ant|post)(erior)?|(med|lat|mid)(ial|eral|dle)?|(rostr|caud|dors|ventr|centr|bas)al"
    r"|pole|head|body|tail|lobe|lobules?|vermal|fissure|proper|orbital|transverse|matter|layer"
    r"|molecular|white|gr[ae]y|br(ain)?|stem|corpus|globus|choroid|spinal|fluid|cerebro|bilateral|avg"
    r"|average|whole|total|of|roi|region|parcel|[gw]m|gc|hp|dc|mm|third|fourth|x?\d+(st|nd|rd|th)?|[ivx]+"
)
_MEASURE_PATTERNS = {
    "thickness": r"thick(ness|avg)?|cth?",
    "area": r"(?<!accumbens )(surf(ace)? ?)?area|surfavg",
    "volume": r"(gray ?)?vol(umes?)?|v[gw]m|[cm]m3|ml",
    "other": r"suvr?|dvr|fa|md|rd|mean|std|sd|max|min|n ?voxels|num ?vert|\w*curv\w*|fold ?ind|lgi"
    r"|gyrification|\w*depth|fractal\w*|thick\w*std|intensity|cbf|pet|power|ratio",
}
_MEASURE = re.compile(
    "|".join(rf"\b(?P<{name}>{pattern})\b" for name, pattern in _MEASURE_PATTERNS.items())
)
_DERIVED = re.compile(
    r"%|total|whole|ass?ym|norm\.?$|white.?surf|cortex.?vol$|matter.?vol$|subcort.?gray"
    r"|supratent|brain.?seg|mask|holes|to.?etiv|unknown|ventricle.?choroid|tissue|^[lr]h.cortex."
    r"|^[lr]?(thickness|surfarea)$",
    re.I,
)
_HEMISPHERE_MEAN = re.compile(r"(of|global|hemi(sphere)?|cort(ex|ical)|instance|\d+| )*")
_FREESURFER_NAMES = {
    normalize_name(name): name
    for name in (*PAIRED_STRUCTURES, *MIDLINE_STRUCTURES, *CORTICAL_REGIONS)
}
_RADIOMIC = re.compile(r"[_.](shape(2D)?|firstorder|gl(cm|rlm|szm|dm)|ngtdm)[_.]\w+$", re.I)
_RADIOMIC_METADATA = re.compile(r"(^|_)diagnostics[_.]")
_MIN_REGIONS = 4  # in a table that consists mostly of regions
_MIN_CERTAIN_REGIONS = 10  # in any other table
_MIN_BLOCK_SIZE = 10  # adjacent measurements that need no familiar header
_SAMPLE_SIZE = 300
_CAT12_ID_COLUMN = "names"
_OPPOSITE_SIDE = {"l": "r", "r": "l"}


class AtlasDialect(Dialect):
    """Marks the imaging features of each table to which no dialect has given conventions."""

    def prepare_study(
        self, sources: list[SourceTable], data: DataConfig, log: ExclusionLog
    ) -> list[SourceTable]:
        sources = [s if s.conventions else _mark_imaging_features(s) for s in sources]
        is_plain = [not any(c.is_imaging for c, *_ in s.table.columns.values()) for s in sources]
        if all(is_plain):
            return sources
        # The label's table describes the subjects, and its scores may have defined the label.
        return [
            _mark_imaging_features(source, needs_regions=False)
            if plain
            and not (source.conventions or source.table.column_index.find_column(data.label))
            else source
            for source, plain in zip(sources, is_plain, strict=True)
        ]


class _ValueProfile(NamedTuple):
    median: float
    relative_std: float
    is_measurement: bool  # unlike a code, a year or a test score


@dataclass(frozen=True)
class HeaderAnatomy:
    """The anatomical information in one header."""

    name: str  # FreeSurfer's name, if it has this region
    side: Any  # "left", "right" or None
    measure: Any  # "volume", "thickness", "area", "other", or None if the header has none
    is_anatomical: bool
    is_subcortical: bool  # so it has no thickness
    is_derived: bool  # a total, a ratio or a similar function of other columns
    side_style: tuple[int, bool] | None  # the side word's length (up to 3), and whether it leads
    has_only_anatomy: bool  # every word is anatomy, a side or a measure


def infer_measure(text: str) -> Any:
    """Return the measure that `text` names: "volume", "thickness", "area", "other" or None."""
    measures = {match.lastgroup for match in _MEASURE.finditer(separate_words(text))}
    if "thickness" in measures and not re.search(r"std|sd\b", text, re.I):
        return "thickness"  # including a mean thickness
    return next((name for name in reversed(_MEASURE_PATTERNS) if name in measures), None)


def parse_anatomy(header: str, starts_with_side: bool = False) -> HeaderAnatomy:
    """Parse `header`. With `starts_with_side` its first letter is the side, as in CAT12's lHip."""
    text = separate_words(f"{header[0]} {header[1:]}" if starts_with_side else header)
    text = re.sub(r"(?<=\d)(?=thick|area|vol)", " ", text)
    words = [word for word in _MEASURE.sub(" ", text).split() if word != "ctx"]
    ends = (0, len(words) - 1)  # a single letter is a side only in these positions
    sides = [word for i, word in enumerate(words) if word in SIDES and (word[1:] or i in ends)]
    name_words = [word for word in words if word not in sides[:1]]
    name = " ".join(name_words)
    standard_name = _FREESURFER_NAMES.get(normalize_name(name))
    side = SIDES[sides[0]] if sides and name else None
    return HeaderAnatomy(
        name=standard_name or name,
        side=side,
        measure=infer_measure(text),
        is_anatomical=bool(standard_name or _ANATOMICAL_TERM.search(text)),
        is_subcortical=bool(_SUBCORTICAL_TERM.search(text)),
        is_derived=bool(_DERIVED.search(header))
        or ("mean" in text and "thick" in text and bool(_HEMISPHERE_MEAN.fullmatch(name))),
        side_style=side and (min(len(sides[0]), 3), words[0] == sides[0]),
        has_only_anatomy=bool(standard_name)
        or all(_QUALIFIER.fullmatch(word) or _ANATOMICAL_TERM.search(word) for word in name_words),
    )


def _mark_imaging_features(source: SourceTable, needs_regions: bool = True) -> SourceTable:
    table = source.table
    first_name = next(iter(table.columns))
    title = first_name if is_freesurfer_id_header(first_name) else source.name
    sample = table.take(np.arange(0, len(table), max(1, len(table) // _SAMPLE_SIZE)))
    updates = _find_radiomic_columns(sample) or _find_regional_columns(sample, title, needs_regions)
    updated = {
        name: tuple(column._replace(**fields) for column in table.columns[name])
        for name, fields in updates.items()
    }
    return source.with_columns({**table.columns, **updated}) if updated else source


def _find_radiomic_columns(table: JoinedTable) -> _ColumnUpdates:
    if not (features := set(filter(_RADIOMIC.search, table.columns))):
        return {}
    metadata = set(filter(_RADIOMIC_METADATA.search, table.columns))
    names = [n for n in table.columns if n in features or not table.get_inferred_role(n)]
    block = _extend_block(_profile_columns(table, names), features) - metadata
    updates: _ColumnUpdates = {n: {"is_imaging": True, "inferred_role": None} for n in block}
    return updates | {name: {"inferred_role": InferredRole.SOFTWARE_METADATA} for name in metadata}


def _find_regional_columns(table: JoinedTable, title: str, needs_regions: bool) -> _ColumnUpdates:
    """Mark regions and their totals. `title`, such as the file name, may state the measure."""
    names = [name for name in table.columns if not table.get_inferred_role(name)]
    known = {name: table.columns[name][0].header for name in names if table.get_region(name)}
    unknown = [name for name in names if name not in known]
    headers = {table.columns[name][0].header.lower() for name in names}

    def parse_header(name: str) -> HeaderAnatomy:
        # A leading l or r is a side only if the contralateral column exists.
        contralateral = _OPPOSITE_SIDE.get(name[0].lower(), "") + name[1:].lower()
        return parse_anatomy(name, name[0] in "lrLR" and contralateral in headers)

    is_segmentation = any(map(is_segmentation_header, list(table.columns)[:2]))
    sample = map(parse_header, unknown[:: max(1, len(unknown) // _SAMPLE_SIZE)])
    if needs_regions and not (known or is_segmentation or any(a.is_anatomical for a in sample)):
        return {}
    profiles = _profile_columns(table, names)
    parsed = {name: parse_header(name) for name in unknown}
    parsed = {n: a for n, a in parsed.items() if a.measure or a.side or not is_subject_trait(n)}
    references = list(map(parse_header, list(known.values())[:_SAMPLE_SIZE]))
    selected = {n for n in _select_region_headers(parsed, references) if profiles[n]} | {*known}
    if is_segmentation:
        # FreeSurfer's id header declares all its columns volumes, but not those appended later.
        last = max((i for i, name in enumerate(names) if name in selected), default=len(names))
        selected.update(name for name in names[:last] if profiles[name])
    familiar = selected - known.keys()
    n_certain = len(known) + sum(
        a.is_anatomical and bool(a.side) for n, a in parsed.items() if n in familiar
    )
    is_mostly_regions = 3 * len(selected) > 2 * (len(known) + len(parsed))
    if n_certain < _MIN_CERTAIN_REGIONS and not (
        is_mostly_regions and len(selected) >= _MIN_REGIONS
    ):
        if needs_regions:
            return {}
        selected, familiar = set(), set()
    # `grip_left` writes its side unlike the regions, so its position does not make it one.
    foreign = {name for name in parsed.keys() - selected if parsed[name].side}
    totals = {
        n for n, a in parsed.items() if a.is_derived or (known and _is_bilateral_total(n, known))
    }
    block = _extend_block(profiles | dict.fromkeys(totals), selected - totals, foreign)
    regions = {name: parsed.get(name) or parse_header(name) for name in block - known.keys()}
    medians = {name: profile.median for name in familiar if (profile := profiles[name])}
    updates = _assign_measures(table, regions, medians, infer_measure(title))
    return updates | {name: {"inferred_role": InferredRole.DERIVED} for name in totals & selected}


def _is_bilateral_total(header: str, known: Collection[str]) -> bool:
    """Return whether `header` lacks a side, and both sides of its region are in `known`."""
    return all(recognize_region(f"{side} {header}")[0] in known for side in ("left", "right"))


def _profile_columns(table: JoinedTable, names: Sequence[str]) -> dict[str, _ValueProfile | None]:
    """Return the profile of each column, or None if it has no number."""
    profiles: dict[str, _ValueProfile | None] = dict.fromkeys(names)
    for name in names:
        values = table.read_unchecked_numbers(name)
        if len(values := np.sort(values[np.isfinite(values)])):
            low, median, high = values[[len(values) * i // 6 for i in (1, 3, 5)]].tolist()
            n_distinct = 1 + int(np.count_nonzero(np.diff(values)))
            is_large_count = median > 150 and n_distinct > len(values) / 2
            is_fractional = n_distinct > min(10, len(values) / 2) and bool((values % 0.5).any())
            relative_std = (high - low) / 2 / (abs(median) or np.nan)
            profiles[name] = _ValueProfile(median, relative_std, is_large_count or is_fractional)
    return profiles


def _extend_block(
    profiles: Mapping[str, _ValueProfile | None], seeds: set[str], foreign: Collection[str] = ()
) -> set[str]:
    """Return `seeds` and the other columns of their block. `profiles` is in table order.

    These are the adjacent columns that share the first word of several seeds, and the measurements
    that fill most of the table, lie between seeds, or adjoin them in a long run or at their scale.
    """
    block = set(seeds)
    for _, group in groupby(profiles, lambda name: separate_words(name).partition(" ")[0]):
        if len(seeds.intersection(names := list(group))) > 1:
            block.update(n for n in names if profiles[n] and not is_subject_trait(n))
    others = {name: profile for name, profile in profiles.items() if name not in block}
    measured = {name: p for name, p in others.items() if p and p.is_measurement}
    indices = {name: index for index, name in enumerate(profiles)}
    seed_indices = {indices[name] for name in block}
    scales = np.array([p[:2] for name in seeds if (p := profiles[name])] or [(np.nan, np.nan)])
    (low, _), (_, relative_std), (high, _) = np.quantile(
        np.nan_to_num(scales), [0.1, 0.5, 0.9], axis=0
    )

    def has_seed_scale(name: str) -> bool:
        median, variation, _ = measured[name]
        is_similar = low / 2 < median < 2 * high and variation < 2 * relative_std
        return is_similar and name not in foreign and not is_subject_trait(name)

    runs = [list(group) for key, group in groupby(profiles, measured.__contains__) if key]
    is_main_content = len(measured) >= max(_MIN_BLOCK_SIZE, 2 / 3 * len(others))
    anchors = set(seed_indices)
    for run in runs:
        follows, precedes = (
            indices[run[0]] - 1 in seed_indices,
            indices[run[-1]] + 1 in seed_indices,
        )
        is_long = len(run) >= _MIN_BLOCK_SIZE and (follows or precedes)
        if is_long or (is_main_content and len(run) >= _MIN_REGIONS):
            anchors.update(map(indices.__getitem__, run))
        elif follows or precedes:
            block.update(takewhile(has_seed_scale, run if follows else reversed(run)))
    span = range(min(anchors, default=0), max(anchors, default=-1) + 1)
    added = (name for name in measured if indices[name] in span and not is_subject_trait(name))
    return block.union(added)


def _select_region_headers(
    parsed: Mapping[str, HeaderAnatomy], known: Sequence[HeaderAnatomy]
) -> set[str]:
    """Return the headers in `parsed` that name regions.

    An anatomical word or a side alone (`CSF_tau`, `grip_left`) counts only if the certain regions,
    or the `known` ones, are written in the same style.
    """
    anatomical = {name: anatomy for name, anatomy in parsed.items() if anatomy.is_anatomical}
    certain = {
        name: anatomy
        for name, anatomy in anatomical.items()
        if anatomy.side or anatomy.has_only_anatomy or anatomy.measure not in (None, "other")
    }
    styles = {anatomy.side_style for anatomy in (*certain.values(), *known)} - {None}
    selected = {*certain, *(name for name in parsed if parsed[name].side_style in styles)}
    ambiguous = anatomical.keys() - selected
    n_without_side = sum(anatomy.side is None for anatomy in certain.values())
    return selected | ambiguous if n_without_side >= max(_MIN_REGIONS, len(ambiguous)) else selected


def _assign_measures(
    head: JoinedTable,
    regions: dict[str, HeaderAnatomy],
    medians: Mapping[str, float],
    table_measure: str | None,
) -> _ColumnUpdates:
    """Take each region's measure from its header, else `table_measure`, else its `medians`."""
    # If most headers state no measure, "Area" in `Supp_Motor_Area` is part of the name.
    if sum(anatomy.measure is None for anatomy in regions.values()) > 0.75 * len(regions):
        regions |= {n: replace(a, measure=None) for n, a in regions.items() if a.measure == "area"}
    unstated = {n: medians[n] for n in regions if regions[n].measure is None and n in medians}
    inferred = _infer_measures_from_medians(unstated, regions)
    # Volumes in ml have the magnitude of thicknesses, but subcortical regions have only volumes.
    if _uses_milliliters(head):
        is_segmentation = any(anatomy.is_subcortical for anatomy in regions.values())
        inferred = dict.fromkeys(unstated, "volume") if is_segmentation else inferred
    updates: _ColumnUpdates = {}
    for name, anatomy in regions.items():
        measure: Any = anatomy.measure or table_measure or inferred.get(name, "other")
        region = Region(anatomy.name, anatomy.side, measure, anatomy.name in CORTICAL_REGIONS)
        is_impossible = anatomy.is_subcortical and measure == table_measure == "thickness"
        is_standard = measure != "other" and not is_impossible
        updates[name] = {"is_imaging": True, "region": region if is_standard else None}
    return updates


def _uses_milliliters(table: JoinedTable) -> bool:
    return bool(table.column_index.find_column(_CAT12_ID_COLUMN)) or any(
        column.region.measure == "volume" and 0 < _compute_median(table, name) <= 10
        for name, (column, *_) in table.columns.items()
        if column.region and column.zero_is_missing
    )


def _compute_median(table: JoinedTable, name: str) -> float:
    values = table.read_unchecked_numbers(name)
    values = values[np.isfinite(values)]
    return float(np.median(values)) if len(values) else np.nan


def _infer_measures_from_medians(
    medians: Mapping[str, float], regions: Mapping[str, HeaderAnatomy]
) -> dict[str, str]:
    """Infer thickness from values near 2.5 mm, and volume from values of hundreds of mm³.

    An area is classified as a volume, which gives it the same head-size correction.
    """
    large = {name: median for name, median in medians.items() if median > 10}
    small = {name: median for name, median in medians.items() if median <= 10}
    measures: dict[str, str] = {}
    if large and np.median(list(large.values())) > 150:
        measures |= dict.fromkeys(large, "volume")
    is_cortical = small and not any(regions[name].is_subcortical for name in small)
    if is_cortical and 1.8 <= np.median(list(small.values())) <= 4:
        measures |= dict.fromkeys(small, "thickness")
    return measures
