"""Convert a cohort's named columns into the arrays that trials use."""

import hashlib
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd

from search.cohort.model import Cohort, Task
from search.config.data import CONFOUNDS_SET
from search.config.messages import StudyError
from search.config.study import EvaluationConfig
from search.planning import TARGET_RULES
from trials.dataset import BoolArray, ColumnData, FeatureData, IntArray
from trials.preprocessing import CONTROL_LABEL, MIN_ALIGNMENT_SUBJECTS, flag_small_sites
from trials.preprocessing.correction import find_estimable_sites

_SIZE_DEPENDENT = re.compile(r"vol|area|[mc]m\^?[23²³]", re.IGNORECASE)
_SIZE_INDEPENDENT = re.compile(r"thick|curv|intensity|suvr|ratio|percent|%", re.IGNORECASE)


@dataclass(frozen=True)
class FeatureLayout:
    """The columns that a search reads, and their encoding. A model stores it for new subjects.

    A correction is listed only if it is fitted. `confounds` and `site` are removed from the
    `corrected` features, and `head_size` from those in `scaled_by_head`. The field names are keys
    of model.json.
    """

    features: tuple[str, ...]
    levels: Mapping[str, tuple[str, ...]]  # of each categorical column, in code order
    head_size: str | None = None
    scaled_by_head: tuple[str, ...] = ()
    confounds: tuple[str, ...] = ()
    site: str | None = None  # new subjects' sites are checked, even if training had only one
    uncorrected: tuple[str, ...] = ()  # confounds, or the site, that are also unmodified features
    harmonized: tuple[str, ...] | None = None  # the sites that ComBat aligns; None in format 1
    # In a table without a study file, these locate a new site's controls or the true target.
    label: str | None = None
    label_values: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # by class
    subject: str | None = None
    parts: Mapping[str, FeatureLayout] = field(default_factory=dict)  # of a combined model, by set

    @classmethod
    def from_cohort(
        cls, cohort: Cohort, feature_set: str, rows: IntArray | None = None
    ) -> FeatureLayout:
        """Return the layout of `feature_set` for a model trained on `rows` (by default, all)."""
        features, data = cohort.feature_sets[feature_set], cohort.data
        corrections = cohort.get_corrections(feature_set)
        confounds, site = corrections.confounds, cohort.site if corrections.harmonize else None
        categorical = set(cohort.table.select_dtypes(exclude="number").columns) | {site}
        numeric = [name for name in features if name not in categorical and name not in confounds]
        if not numeric or feature_set == CONFOUNDS_SET:
            numeric, confounds, site = [], (), None
        scaled = _select_size_dependent(cohort, numeric, corrections.head_size)
        levels = {
            column: tuple(sorted(_convert_to_text(cohort.table[column]).dropna().unique()))
            for column in (*features, *confounds, site)
            if column is not None and column in categorical
        }
        uncorrected = tuple(name for name in features if name in confounds or name == site)
        head_size = corrections.head_size if scaled else None
        layout = cls(features, levels, head_size, scaled, confounds, site, uncorrected, ())
        if site is None:
            reads_label = TARGET_RULES[cohort.target_type].reads_label
            return replace(layout, label=data.label if reads_label else None)
        sites = layout._encode_sites(cohort.table, site)
        codes = find_estimable_sites(sites if rows is None else sites[rows])
        return replace(
            layout,
            harmonized=tuple(levels[site][code] for code in codes) if len(codes) > 1 else (),
            label=data.label,
            label_values={
                name: tuple(sorted(set(cohort.labels[members])))
                for name, members in cohort.classes.items()
            },
            subject=data.subject.column if data.subject and not data.subject.pattern else None,
        )

    def combine_parts(self, parts: Mapping[str, FeatureLayout]) -> FeatureLayout:
        """Return a combined model's layout: these features, and every covariate of `parts`.

        It only lists the input columns. Each part applies its own corrections.
        """
        layouts = list(parts.values())
        head_sizes = sorted({layout.head_size for layout in layouts if layout.head_size})
        head_size = self.head_size if self.head_size in head_sizes else next(iter(head_sizes), None)
        confounds = [name for layout in layouts for name in layout.confounds]
        confounds += [name for name in head_sizes if name != head_size]
        scaled = [name for layout in layouts for name in layout.scaled_by_head]
        corrected = {name for layout in layouts for name in layout.corrected}
        levels = {name: values for name, values in self.levels.items() if name in self.features}
        for layout in layouts:
            levels |= layout.levels
        return replace(
            next((layout for layout in layouts if layout.site), layouts[0]),
            features=self.features,
            parts=parts,
            levels=levels,
            head_size=head_size,
            scaled_by_head=tuple(dict.fromkeys(scaled)),
            confounds=tuple(dict.fromkeys(confounds)),
            uncorrected=tuple(name for name in self.features if name not in corrected),
        )

    @property
    def corrected(self) -> tuple[str, ...]:
        """The features from which the effects of `site` and `confounds` are removed."""
        if self.site is None and not self.confounds:
            return ()
        excluded = {*self.levels, *self.uncorrected}
        return tuple(name for name in self.features if name not in excluded)

    @property
    def columns(self) -> tuple[str, ...]:
        """The required input columns: the features, then the covariates."""
        names = (*self.features, self.head_size, *self.confounds, self.site)
        return tuple(dict.fromkeys(name for name in names if name is not None))

    @property
    def n_encoded_features(self) -> int:
        """The number of feature columns after one-hot encoding."""
        return sum(len(self.levels.get(name, [name])) for name in self.features)

    def extract_features(self, table: pd.DataFrame) -> FeatureData:
        """Return the features and covariates of every row of `table` as numeric arrays."""
        head_size = None if self.head_size is None else table[self.head_size].to_numpy(np.float64)
        return FeatureData(
            features=self._encode_columns(table, self.features),
            head_size=head_size,
            scales_with_head=_build_mask(self.features, self.scaled_by_head),
            confounds=self._encode_columns(table, self.confounds) if self.confounds else None,
            sites=None if self.site is None else self._encode_sites(table, self.site),
            uncorrected=_build_mask(self.features, self.uncorrected) if self.uncorrected else None,
        )

    def _encode_sites(self, table: pd.DataFrame, site: str) -> IntArray:
        """Return site codes: -1 if missing, and a distinct code for each unseen site."""
        codes = self._encode_levels(table, site).fillna(-1).to_numpy(np.int64, copy=True)
        if (unseen := codes == len(self.levels[site])).any():
            codes[unseen] += pd.factorize(_convert_to_text(table[site])[unseen].str.casefold())[0]
        return codes

    def _encode_columns(self, table: pd.DataFrame, names: Sequence[str]) -> ColumnData:
        is_category = _build_mask(names, self.levels)
        if table.columns.tolist() != list(names):  # selection dominates the time for a single row
            table = table[list(names)]
        if is_category.any():
            codes = {
                name: self._encode_levels(table, name) for name in names if name in self.levels
            }
            table = pd.concat([table.drop(columns=list(codes)), pd.DataFrame(codes)], axis=1)
            table = table[list(names)]
        return ColumnData(table.to_numpy(np.float64), is_category)

    def _encode_levels(self, table: pd.DataFrame, column: str) -> pd.Series:
        """Return level codes: NaN if missing, and one code for all unseen levels."""
        text, levels = _convert_to_text(table[column]), self.levels[column]
        codes = text.str.casefold().map({name.casefold(): code for code, name in enumerate(levels)})
        return codes.astype(np.float64).mask(codes.isna() & text.notna(), len(levels))


def extract_task_features(
    cohort: Cohort, task: Task, layout: FeatureLayout, evaluation: EvaluationConfig
) -> FeatureData:
    """Return the feature data of the task's rows, after validating `evaluation.new_sites`."""
    feature_data = layout.extract_features(cohort.table).take(task.rows)
    if evaluation.new_sites is None:
        return feature_data
    harmonized = any(cohort.get_corrections(name).harmonize for name in cohort.feature_sets)
    if evaluation.outer != "site" or not harmonized:
        raise StudyError(
            "`evaluation.new_sites` needs `evaluation.outer: site` and `data.harmonize`. "
            "Set those, or remove it."
        )
    if evaluation.new_sites == "controls":
        _check_site_controls(cohort, task, feature_data.sites)
    return replace(feature_data, new_sites=evaluation.new_sites)


def format_sites(sites: pd.Series) -> str:
    """Return a comma-separated list of up to 12 distinct site names."""
    names = _convert_to_text(sites).fillna("(blank)").unique()
    return ", ".join(names[:12]) + (f" and {len(names) - 12:,} more" if len(names) > 12 else "")


def hash_subjects(subjects: Iterable[str]) -> IntArray:
    """Return a non-negative 63-bit hash of each id, shape (n_rows,)."""
    digests = (hashlib.blake2b(subject.encode(), digest_size=8).digest() for subject in subjects)
    return np.array([int.from_bytes(digest) >> 1 for digest in digests], dtype=np.int64)


def _check_site_controls(cohort: Cohort, task: Task, sites: IntArray | None) -> None:
    """Require controls at every site: aligning only some sites would itself separate classes."""
    if not TARGET_RULES[cohort.target_type].has_controls:
        raise StudyError(
            f"`evaluation.new_sites: controls` needs classes, and {task.name} is a "
            f"{cohort.target_type} target, which has no controls. Choose `all` or `as_is`."
        )
    if sites is None:
        return
    subjects = hash_subjects(cohort.groups[task.rows])
    is_small = flag_small_sites(sites, subjects, task.target.class_indices == CONTROL_LABEL)
    if is_small.any():
        raise StudyError(
            f"`evaluation.new_sites: controls` needs {MIN_ALIGNMENT_SUBJECTS} subjects of class "
            f"{task.classes[CONTROL_LABEL]} at each site. In {task.name}, these have fewer: "
            f"{format_sites(cohort.table[cohort.site].iloc[task.rows[is_small]])}. "
            "Exclude them with `where`, or choose `all` or `as_is`."
        )


def _build_mask(names: Sequence[str], selected: Iterable[str]) -> BoolArray:
    return np.fromiter(map(set(selected).__contains__, names), bool, len(names))


def _convert_to_text(column: pd.Series) -> pd.Series:
    if pd.api.types.is_numeric_dtype(column):
        column = column.map("{:.15g}".format, na_action="ignore")
    return column.astype("string")


def _select_size_dependent(
    cohort: Cohort, features: Sequence[str], head_size: str | None
) -> tuple[str, ...]:
    """Return the features that scale with head size: volumes, areas and unrecognised measures."""
    if head_size is None:
        return ()
    covariates = {*cohort.descriptive_columns, *cohort.inferred_age_columns}
    if cohort.regions:  # a column that the user adds to recognised regions is seldom a volume
        covariates |= cohort.explicit_features

    def is_size_dependent(name: str) -> bool:
        if name in cohort.regions:
            return cohort.regions[name].measure != "thickness"
        if name == head_size or _SIZE_INDEPENDENT.search(name):
            return False
        return name not in covariates or bool(_SIZE_DEPENDENT.search(name))

    return tuple(filter(is_size_dependent, features))
