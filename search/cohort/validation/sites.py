"""Detect site and scanner variables. A model can learn one that is associated with the label."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from search.cohort.columns import TextArray, ValueArray, is_missing, unify_spelling
from search.cohort.joined_table import JoinedTable
from search.cohort.joins.candidates import (
    combine_indicators,
    extract_tokens,
    find_indicator_sets,
    read_code_columns,
)
from search.cohort.joins.ids import read_key
from search.cohort.joins.rows import IdentifiedRows
from search.cohort.joins.sharing import Measurements, sample_column_indices, sample_row_indices
from search.cohort.names.inference import is_acquisition, is_field_strength, is_subject_trait
from search.cohort.validation.association import LabelContrast, compute_association
from search.config.data import KeyConfig
from search.config.messages import format_count

type SiteKey = KeyConfig | tuple[str, ...]  # a column or a part of it, or indicator columns

SOURCE_FILE = "the file that a row came from"
_MAX_LEVELS, _MAX_TEXT_LEVELS = 30, 100  # a column with more distinct values is not a site
_KNOWN_SITE_ALPHA, _MIN_INFERRED_AUC = 0.025, 0.6
_SHIFT_ALPHA = 0.002
_MAX_SITE_FEATURES = 3  # with more site-like features, the features are categorical by design
_MIN_SERIES_LENGTH = 4
# A sex, a genotype, or markers such as A+T-.
_BIOLOGICAL_LEVEL = re.compile(
    r"[mfw]|(fe)?male|(wo)?man|[acgt]{2}|\w{1,4}[/|]\w{1,4}|[eε]?[234][_-]?[eε]?[234]"
    r"|(\w+[+-])+"
)


@dataclass(frozen=True)
class ConfoundingSites:
    """The site variables that predict a task's label; `name` and `codes` are None without any."""

    name: str | None
    codes: NDArray[np.int64] | None  # aligned with the task's rows
    notices: tuple[str, ...]


def read_site(table: JoinedTable, key: SiteKey) -> tuple[str, TextArray]:
    """Return the display name and the values of one item of `possible_sites`."""
    option = "`possible_sites`"
    if isinstance(key, tuple):
        names = table.column_index.require_columns(key, option)
        return f"the indicators {names[0]} to {names[-1]}", combine_indicators(table, names)
    name = table.column_index.require_column(key.column, option)
    if key.pattern:
        return f"a part of {name}", read_key(table, key, option, lenient=True)
    return name, unify_spelling(table.read_text(name))


def find_sites(
    rows: IdentifiedRows,
    names: Sequence[str],
    id_columns: Collection[str],
    features: Mapping[str, ValueArray],
    known: Collection[TextArray],
    contrasts: Sequence[LabelContrast],
) -> list[SiteKey]:
    """Return the groupings by the columns `names`, or by tokens of `id_columns`, that are sites.

    A site has few values, predicts the label, and shifts the `features` within one class and one
    `known` site. An acquisition-related name stands in for the shift.
    """
    sampled = sample_row_indices(len(rows))
    table = rows.table.take(sampled)
    columns = read_code_columns(table, names)
    candidates: dict[SiteKey, ValueArray] = {}
    for members in find_indicator_sets(columns):
        candidates[members] = combine_indicators(table, members)
    candidates |= {KeyConfig(column=name): column for name, column in columns.items()}
    for name in sorted(id_columns):
        tokens = extract_tokens(table.read_raw_text(name))
        candidates |= {KeyConfig(column=name, pattern=key): tokens[key] for key in tokens}
    contrasts = [_restrict_contrast(contrast, sampled) for contrast in contrasts]
    keys = [key for key in candidates if _may_be_site(key, candidates[key], contrasts)]
    indicators = {name for key in keys if isinstance(key, tuple) for name in key}
    keys = [key for key in keys if isinstance(key, tuple) or key.column not in indicators]
    sites = [key for key in keys if _is_named_site(key)]
    items = _find_numbered_items({name: columns[name] for name in columns if name in features})
    keys = [key for key in keys if key not in sites and key not in items]
    plain = [key for key in keys if isinstance(key, KeyConfig) and key.column in features]
    keys = [key for key in keys if len(plain) <= _MAX_SITE_FEATURES or key not in plain]

    numeric = [name for name, column in features.items() if column.dtype != object and keys]
    values = {
        numeric[i]: features[numeric[i]][sampled] for i in sample_column_indices(len(numeric))
    }
    strata = [column[sampled] for column in (rows.labels, *known)]
    measurements = Measurements.from_columns(values.items(), strata)
    for key in keys:
        name = key.column if isinstance(key, KeyConfig) else ""
        sharing = measurements.test(candidates[key], contrasts[0].rows, name)
        if sharing.p_value < _SHIFT_ALPHA / len(keys):
            sites.append(key)
            if isinstance(key, KeyConfig) and key.pattern:  # another token must add to this one
                strata.append(candidates[key])
                measurements = Measurements.from_columns(values.items(), strata)
    return sites


def _find_numbered_items(columns: Mapping[str, ValueArray]) -> set[KeyConfig]:
    """Return the columns of few values that form a series, such as `rs429358` or `item_3`.

    Such a series is a block of measurements, which may correlate with the other features.
    """
    series = defaultdict(list)
    for name, column in columns.items():
        if len(pd.unique(column)) <= _MAX_LEVELS:
            series[re.sub(r"\d+", "0", name)].append(KeyConfig(column=name))
    return {key for keys in series.values() if len(keys) >= _MIN_SERIES_LENGTH for key in keys}


def get_site_columns(key: SiteKey) -> tuple[str, ...]:
    """Return the columns that hold nothing but the site, and so are not features."""
    return key if isinstance(key, tuple) else () if key.pattern else (key.column,)


def _restrict_contrast(contrast: LabelContrast, sampled: NDArray[np.int64]) -> LabelContrast:
    kept = np.isin(contrast.rows, sampled)
    return LabelContrast(np.searchsorted(sampled, contrast.rows[kept]), contrast.positive[kept])


def _is_named_site(key: SiteKey) -> bool:
    return any(map(is_acquisition, get_site_columns(key)[:1]))


def _may_be_site(key: SiteKey, column: ValueArray, contrasts: Sequence[LabelContrast]) -> bool:
    """Return whether `column` has few values and predicts the label, short of determining it."""
    is_text, is_named = column.dtype == object, _is_named_site(key)
    levels = pd.unique(known := column[~is_missing(column)])
    max_levels = min(_MAX_TEXT_LEVELS if is_text else _MAX_LEVELS, max(2, len(column) // 5))
    if len(levels) > max_levels or len(known) <= (0.5 if is_named else 0.8) * len(column):
        return False
    is_biological = is_text and all(_BIOLOGICAL_LEVEL.fullmatch(text.lower()) for text in levels)
    if not is_named and (is_biological or any(map(is_subject_trait, get_site_columns(key)))):
        return False
    category = np.where(is_missing(column), "", column.astype(str)).astype(object)
    auc, p_value = compute_association(category, contrasts)
    return p_value < _KNOWN_SITE_ALPHA and (
        is_named or (auc >= _MIN_INFERRED_AUC and not _determines_label(category, contrasts, 0.95))
    )


def _determines_label(
    column: TextArray, contrasts: Sequence[LabelContrast], min_auc: float
) -> bool:
    return all(compute_association(column, [item]).auc >= min_auc for item in contrasts)


def find_confounding_sites(
    possible: Mapping[str, TextArray],
    rows: NDArray[np.int64],
    contrasts: Sequence[LabelContrast],
    task: str,
) -> ConfoundingSites:
    """Return the `possible` sites that predict the label, crossing those that add information."""
    strength = {name: compute_association(column, contrasts) for name, column in possible.items()}
    names: list[str] = []
    notices = []
    crossed, p_value = None, 1.0
    for name in sorted(strength, key=lambda name: strength[name].p_value):
        if strength[name].p_value >= _KNOWN_SITE_ALPHA:
            break
        if name == SOURCE_FILE and _determines_label(possible[name], contrasts, min_auc=1.0):
            notices.append(
                f"Each class of {task} comes from files of its own, so a difference in how the "
                "files were made is confounded with the difference between the classes."
            )
            continue
        finer = (possible[name] if crossed is None else crossed + possible[name]) + "\n"
        joint = compute_association(finer, contrasts).p_value
        if joint < p_value / 10 or crossed is None:
            crossed, p_value = finer, joint
            names.append(name)
            notices.append(
                f"{name.capitalize() if name == SOURCE_FILE else name} alone predicts the label "
                f"in {task} (AUC {strength[name].auc:.2f}), so the result must also hold among "
                "subjects who share it."
            )
    codes = None if crossed is None else pd.factorize(crossed[rows], sort=True)[0]
    return ConfoundingSites(" and ".join(names) or None, codes, tuple(notices))


def describe_mixed_field_strengths(
    possible: Mapping[str, TextArray], handled: Collection[str]
) -> list[str]:
    """Return notices about mixed field strengths, which shift features regardless of the label."""
    notices = []
    for name in (name for name in possible if is_field_strength(name) and name not in handled):
        counts = pd.Series(possible[name][possible[name] != ""]).value_counts()
        if 1 < len(counts) <= 4:
            sizes = [f"{format_count(n, 'scan')} at {value}" for value, n in counts.items()]
            notices.append(
                f"Field strengths are mixed ({name}): {', '.join(sizes)}. Keep one with `where`, "
                "or set `site` (--site) to this column and enable `harmonize`."
            )
    return notices
