"""The arrays that a trial works on."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from trials.targets import Target

FloatArray = NDArray[np.float64]
IntArray = NDArray[np.int64]
BoolArray = NDArray[np.bool_]
# The rows that estimate the shift of a site unseen in training: its controls, all, or none.
NewSitePolicy = Literal["controls", "all", "as_is"]


@dataclass(frozen=True)
class ColumnData:
    """Raw columns. NaN is a missing value, and categories are coded 0, 1, 2 and so on."""

    values: FloatArray  # (n_rows, n_columns)
    is_category: BoolArray  # (n_columns,)

    def take(self, rows: IntArray) -> ColumnData:
        return ColumnData(self.values[rows], self.is_category)


@dataclass(frozen=True)
class FeatureData:
    """The features and nuisance variables of each row. A correction applies if its field is set."""

    features: ColumnData
    head_size: FloatArray | None = None  # (n_rows,)
    scales_with_head: BoolArray | None = None  # (n_features,) the features corrected for head size
    confounds: ColumnData | None = None  # regressed out of every numeric feature
    sites: IntArray | None = None  # (n_rows,) codes to harmonise by; -1 is an unknown site
    uncorrected: BoolArray | None = None  # (n_features,) confounds that are also features
    new_sites: NewSitePolicy = "as_is"  # how a fold treats a held-out site

    def take(self, rows: IntArray) -> FeatureData:
        return replace(
            self,
            features=self.features.take(rows),
            head_size=None if self.head_size is None else self.head_size[rows],
            confounds=None if self.confounds is None else self.confounds.take(rows),
            sites=None if self.sites is None else self.sites[rows],
        )


@dataclass(frozen=True)
class Dataset:
    """The rows of one task under one feature set."""

    feature_data: FeatureData
    target: Target
    subjects: IntArray  # (n_rows,) a non-negative hash of the subject id
    strata: IntArray  # (n_rows,) for stratified splits; a subset keeps those of the full dataset

    @classmethod
    def from_target(cls, feature_data: FeatureData, target: Target, subjects: IntArray) -> Dataset:
        return cls(feature_data, target, subjects, target.strata)

    def take(self, rows: IntArray) -> Dataset:
        target, subjects = self.target.take(rows), self.subjects[rows]
        return Dataset(self.feature_data.take(rows), target, subjects, self.strata[rows])
