"""List the candidate groupings of rows: columns of codes, tokens of ids and sets of indicators."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
import pandas as pd

from search.cohort.columns import TextArray, ValueArray, match_values, unify_spelling
from search.cohort.joined_table import JoinedTable
from search.cohort.joins.ids import count_distinct, extract_pattern

_MAX_INSPECTED = 300  # columns
_N_SCREENED_ROWS = 100
_MAX_TOKENS = 8
_SEPARATORS = "-_. /"


def read_code_columns(table: JoinedTable, names: Sequence[str]) -> dict[str, ValueArray]:
    """Return the columns whose values repeat, and are text, integers or a few other numbers."""
    screened = table.take(np.arange(len(table))[:: max(1, len(table) // _N_SCREENED_ROWS)])
    if len(names) > 2 * _MAX_INSPECTED:  # codes precede or follow a block of measurements
        names = [*names[:_MAX_INSPECTED], *names[-_MAX_INSPECTED:]]
    columns: dict[str, ValueArray] = {}
    for name in names:
        numbers = screened.read_unchecked_numbers(name)
        numbers = numbers[np.isfinite(numbers)]
        if (numbers % 1).any() and len(set(numbers)) > len(screened) / 10:
            continue
        numbers = table.read_unchecked_numbers(name)
        n_numbers = np.isfinite(numbers).sum()
        if n_numbers > (~table.is_missing(name)).sum() / 2:
            if 1 < len(np.unique(numbers[np.isfinite(numbers)])) < n_numbers:
                columns[name] = np.where(np.isfinite(numbers), numbers, np.nan)
        elif 1 < count_distinct(text := table.read_raw_text(name)) < (text != "").sum():
            columns[name] = unify_spelling(text) if count_distinct(text) <= _MAX_INSPECTED else text
    return columns


def extract_tokens(ids: TextArray) -> dict[str, TextArray]:
    """Return, by pattern, each distinct grouping by a token of `ids` or by a run of tokens."""
    tokens: dict[str, TextArray] = {}
    seen = {pd.factorize(ids)[0].tobytes()}
    examples = list(filter(None, ids[:: max(1, len(ids) // _N_SCREENED_ROWS)]))
    for pattern in _generate_patterns(examples):
        if 2 * sum(re.fullmatch(pattern, text) is not None for text in examples) < len(examples):
            continue
        extracted = extract_pattern(ids, pattern)
        extracted = np.where(extracted == "", ids, extracted)
        if (codes := pd.factorize(extracted)[0]).any() and codes.tobytes() not in seen:
            seen.add(codes.tobytes())
            tokens[pattern] = extracted
    return tokens


def _generate_patterns(ids: Sequence[str]) -> Iterator[str]:
    present = "".join(mark for mark in _SEPARATORS if any(mark in text for text in ids))
    mark, token = "_" if present == "_" else f"[{present}]", f"[^{present}]+"
    n_marks = max((sum(map(text.count, present)) for text in ids), default=0)
    counts = range(1, min(n_marks, _MAX_TOKENS) + 1)
    for count in counts:
        yield f"(.*){mark}{token}" if count == 1 else f"(.*)(?:{mark}{token}){{{count}}}"
        yield f"({mark.join([token] * count)}).*"
    yield r"(.*\d)[A-Za-z]+\d*"
    for count in counts:
        leading = f"(?:{token}{mark}){{{count}}}"
        yield from (f"{leading}({token}).*", f"{leading}(.*)", f"({leading}){token}{mark}(.*)")
    yield from (r"([A-Za-z]+).*", r"(\D*\d+).*")


def combine_indicators(table: JoinedTable, names: Iterable[str]) -> TextArray:
    """Return the name of the indicator that is set in each row, or "none"."""
    levels = np.full(len(table), "none", object)
    for name in names:
        levels[match_values(table.read_raw_text(name), ["1", "true"])] = name
    return levels


def find_indicator_sets(columns: Mapping[str, ValueArray]) -> list[tuple[str, ...]]:
    """Return the runs of two or more binary `columns` of which at most one is set in any row."""
    runs: list[list[str]] = []
    covered = None
    for name, column in columns.items():
        if len(levels := pd.unique(column)) > 3:
            continue
        text = np.array([str(level) for level in levels], object)
        if not match_values(text, ["0", "1", "false", "true", "nan", ""]).all():
            continue
        is_set = np.isin(column, levels[match_values(text, ["1", "true"])])
        if covered is None or (covered & is_set).any():
            runs.append([])
            covered = np.zeros(len(column), bool)
        runs[-1].append(name)
        covered |= is_set
    return [tuple(run) for run in runs if len(run) > 1]
