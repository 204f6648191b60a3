"""Identify subjects and kinship groups, whose rows must stay on one side of every split."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from search.cohort.columns import BoolArray, TextArray, map_distinct
from search.cohort.joins.ids import RowIdentifier, count_distinct, normalize_ids


def infer_subject_identifier(
    identifiers: Sequence[RowIdentifier], rows: BoolArray
) -> RowIdentifier | None:
    """Return the subject identifier with the fewest distinct values in `rows`, or None."""
    candidates = [i for i in identifiers if i.is_subject and (i.values[rows] != "").mean() > 0.5]
    return min(candidates, key=lambda i: count_distinct(i.values[rows]), default=None)


def unify_subject_spellings(subjects: TextArray) -> TextArray:
    """Replace equivalent spellings, such as `sub-01` and `01`, by the first in sort order."""
    spellings = np.array(sorted(set(subjects), reverse=True), object)
    by_key = dict(zip(normalize_ids(spellings), spellings, strict=True))
    if len(by_key) == len(spellings):
        return subjects
    return map_distinct(by_key.__getitem__, normalize_ids(subjects))


def find_pairs_sharing_code(codes: TextArray, linked: BoolArray) -> NDArray[np.int64]:
    """Pair each `linked` row with the first that has its code. Return shape (n_pairs, 2)."""
    rows = np.flatnonzero(linked)
    first_rows = pd.Series(rows).groupby(codes[rows]).transform("first").to_numpy(np.int64)
    return np.column_stack([first_rows, rows])[first_rows != rows]


def merge_linked_groups(groups: TextArray, pairs: NDArray[np.int64]) -> TextArray:
    """Union the `groups` of each pair of rows. A merged group takes the smallest of its names."""
    parents: dict[str, str] = {}

    def find_root(group: str) -> str:
        while group in parents:
            parents[group] = group = parents.get(parents[group], parents[group])  # path halving
        return group

    for linked_groups in groups[pairs]:
        root, *others = sorted(set(map(find_root, linked_groups)))
        parents |= dict.fromkeys(others, root)
    return map_distinct(find_root, groups) if parents else groups


def has_kinship_code(codes: TextArray) -> BoolArray:
    """Return a mask of the rows whose code identifies a kinship group.

    Pedigree files write 0, -1 or -9 for an unknown parent, which then outnumbers every real code.
    """
    sizes = pd.Series(codes[codes != ""]).value_counts()
    is_sentinel = sizes.index.isin(["0", "-1", "-9"])
    unknown = sizes.index[is_sentinel & (sizes > sizes[~is_sentinel].to_numpy().max(initial=1))]
    return ~pd.Index(codes).isin(["", *unknown])
