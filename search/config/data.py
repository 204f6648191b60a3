"""The `data` section of a study file: the tables, and the roles of their columns."""

import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator
from pydantic.json_schema import SkipJsonSchema

from search.config.options import Cell, ConfigSection, coerce_to_cell, suggest_name
from search.config.space import SpaceConfig

BUILTIN_FEATURE_SETS = ("volumes", "thickness", "both", "area", "measures", "all")
CONFOUNDS_SET = "confounds"
MAX_TABLES = 200
MAX_FEATURE_SETS = 100


def _is_frame(value: Any) -> bool:
    # Duck typing, so that reading a study file does not import pandas.
    return hasattr(value, "iloc") and hasattr(value, "columns")


def _coerce_to_list(value: Any) -> Any:
    is_scalar = isinstance(value, str | int | float | dict | os.PathLike | ConfigSection)
    return [value] if is_scalar or _is_frame(value) else value


def _flatten_column_codes(value: Any) -> Any:
    """Return a list in which each `{COLUMN: [CODE, ...]}` has become `COLUMN=CODE` entries."""
    if not isinstance(items := _coerce_to_list(value), list | tuple):
        return items
    entries = []
    for item in items:
        if not isinstance(item, dict):
            entries.append(item)
            continue
        for column, codes in item.items():
            codes = codes if isinstance(codes, list | tuple) else [codes]
            entries += [f"{column}={coerce_to_cell(code)}" for code in codes]
    return entries


ValueList = Annotated[tuple[Cell, ...], BeforeValidator(_coerce_to_list)]
CodeList = Annotated[tuple[Cell, ...], BeforeValidator(_flatten_column_codes)]
NameList = Annotated[tuple[str, ...], BeforeValidator(_coerce_to_list)]


class KeyConfig(ConfigSection):
    """A column, or the part that a pattern captures. `COLUMN=PATTERN` is a shorthand."""

    column: str = Field(description="The column's name.")
    pattern: str | None = Field(
        None,
        max_length=200,
        description="A regular expression. Its capture groups are used, as in `(.*)_ASEG`.",
    )

    @model_validator(mode="before")
    @classmethod
    def _parse_shorthand(cls, value: Any) -> Any:
        # A command-line flag cannot hold a mapping: --subject 'name=(.*)_[0-9]+'
        if isinstance(value, str) and (match := re.fullmatch(r"([^=(]+)=(.*\(.*\).*)", value)):
            return {"column": match[1], "pattern": match[2]}
        return {"column": value} if isinstance(value, str | int) else value

    @field_validator("pattern")
    @classmethod
    def _check_pattern(cls, pattern: str | None) -> str | None:
        try:
            captures = pattern is None or re.compile(pattern).groups > 0
        except re.error as error:
            raise ValueError(f"{pattern!r} is not a regular expression: {error}") from None
        if not captures:
            raise ValueError(f"pattern {pattern!r} needs a capture group, as in '(.*)_T1'")
        return pattern


KeyList = Annotated[
    tuple[KeyConfig, ...], BeforeValidator(_coerce_to_list), Field(min_length=1, max_length=10)
]


class Condition(ConfigSection):
    """A filter on a column's values. A value or a list is a shorthand for `values`."""

    values: ValueList | None = Field(None, description="One of these, in any letter case.")
    other_than: ValueList | None = Field(None, description="None of these. A missing value passes.")
    min: float | None = Field(None, description="This number or more.")
    max: float | None = Field(None, description="This number or less.")
    above: float | None = Field(None, description="More than this number.")
    below: float | None = Field(None, description="Less than this number.")

    @model_validator(mode="before")
    @classmethod
    def _parse_shorthand(cls, value: Any) -> Any:
        return value if isinstance(value, dict | Condition) else {"values": coerce_to_cell(value)}

    @model_validator(mode="after")
    def _check_not_empty(self) -> Self:
        if not (self.values or self.other_than or self.is_range):
            raise ValueError("give a list of values, or a range such as {min: 60} or {above: 0}")
        return self

    @property
    def is_range(self) -> bool:
        return any(bound is not None for bound in (self.min, self.max, self.above, self.below))


class TableConfig(ConfigSection):
    """A file, a FreeSurfer subjects directory or, from Python, a DataFrame."""

    path: Path | None = Field(
        None, description="A file, a pattern such as `?h.aparc.tsv`, or a subjects directory."
    )
    frame: SkipJsonSchema[Any] = Field(
        None, exclude=True, repr=False, description="From Python, a DataFrame in place of `path`."
    )
    id: KeyList | None = Field(
        None, description="This table's id, where it differs from the study's."
    )
    columns: NameList | None = Field(
        None, description="Names or patterns of the columns to keep. The id is always kept."
    )
    prefix: str | None = Field(
        None, description="A prefix for this table's column names, if another has the same names."
    )
    id_prefix: str | None = Field(
        None,
        description="A prefix for this table's ids, if another table uses them for other subjects. "
        "By default, inferred from the measurements; `''` is none.",
    )
    fill_down: NameList | None = Field(
        None,
        description="Columns whose empty cells take the value above them. By default, an id that "
        "is written only in each subject's first row; `[]` is none.",
    )
    label: Cell | None = Field(
        None, description="The class of all of this table's rows, where each class has a file."
    )
    sheet: str | None = Field(
        None, description="The sheet of a workbook, file of an archive or R data frame to read."
    )
    encoding: str | None = Field(
        None, description="The text encoding, if not UTF-8, UTF-16 or Windows-1252."
    )
    decimal: Literal[".", ","] | None = Field(
        None, description="The decimal mark, for a file in which `1,234` could be read two ways."
    )

    @model_validator(mode="before")
    @classmethod
    def _parse_shorthand(cls, value: Any) -> Any:
        if _is_frame(value):
            return {"frame": value}
        return {"path": value} if isinstance(value, str | os.PathLike) else value

    @model_validator(mode="after")
    def _check_one_source(self) -> Self:
        if (self.path is None) == (self.frame is None):
            raise ValueError("give each table a `path` or, from Python, a DataFrame")
        if self.frame is not None and not _is_frame(self.frame):
            raise ValueError("`frame` must be a pandas DataFrame; give a file as `path`")
        return self


class TimeConfig(ConfigSection):
    """The time of each visit. A column name suffices if the unit can be inferred."""

    column: str = Field(description="The column that holds the time.")
    unit: Literal["days", "months", "years", "date", "visit"] | None = Field(
        None,
        description="`visit` is a code such as `bl` or `m06`. By default, inferred from the "
        "column's name or values.",
    )
    format: str | None = Field(
        None, description="How dates are written, such as `%d/%m/%Y`, where that is ambiguous."
    )

    @model_validator(mode="before")
    @classmethod
    def _parse_shorthand(cls, value: Any) -> Any:
        return {"column": value} if isinstance(value, str) else value


class FollowUpConfig(ConfigSection):
    """How the diagnoses at a subject's visits become CN, sMCI, cMCI or AD."""

    horizon: float = Field(
        36, gt=0, le=1200, description="Months from baseline within which conversion counts."
    )
    tolerance: float = Field(
        0,
        ge=0,
        le=24,
        description="Months past the horizon in which a first diagnosis of dementia still counts, "
        "for visits that came late. It never shortens the follow-up that `stable` needs.",
    )
    normal: ValueList = Field(
        (), description="Diagnoses that mean normal, besides `CN` and the like."
    )
    mci: ValueList = Field((), description="Diagnoses that mean MCI, besides `MCI` and the like.")
    dementia: ValueList = Field(
        (), description="Diagnoses that mean AD, besides `AD` and the like."
    )
    other: ValueList = Field((), description="Diagnoses, such as `FTD`, that exclude a subject.")
    normal_converters: bool = Field(
        False,
        description="Label normal subjects who became impaired within the horizon `cCN`, instead "
        "of excluding them.",
    )
    longitudinal_scans: bool = Field(
        False,
        description="Accept measures from FreeSurfer's longitudinal stream, although they were "
        "computed with the subject's later scans.",
    )


class FeatureSetConfig(ConfigSection):
    """Columns that are searched together. A list is a shorthand for `columns`."""

    columns: NameList = Field(
        (),
        description="Names, patterns such as `*Hippocampus`, or a built-in set: `volumes`, "
        "`thickness`, `both`, `area`, `measures` for every measure from images, or `all` for "
        "every column that is safe by default.",
    )
    combine: NameList | None = Field(
        None,
        min_length=2,
        description="In place of `columns`: other sets, each searched alone, whose scores are "
        "combined in an ensemble with those of a joint linear model of all of them.",
    )
    space: SpaceConfig | None = Field(None, description="What to search for this set alone.")
    confounds: NameList | None = Field(
        None, description="This set's confounds, in place of the study's. `[]` is none."
    )
    head_size: bool | str | None = Field(
        None, description="This set's correction for head size, in place of the study's."
    )
    harmonize: bool | None = Field(
        None, description="Whether to remove site effects from this set, whatever the study says."
    )

    @model_validator(mode="before")
    @classmethod
    def _parse_shorthand(cls, value: Any) -> Any:
        return {"columns": value} if isinstance(value, str | list | tuple) else value

    @model_validator(mode="after")
    def _check_columns_or_parts(self) -> Self:
        if bool(self.columns) == bool(self.combine):
            raise ValueError("give a feature set either `columns` or `combine`")
        overrides = (self.space, self.confounds, self.head_size, self.harmonize)
        if self.combine and any(option is not None for option in overrides):
            raise ValueError("a combined set takes its space and its corrections from its parts")
        if self.combine and len(set(self.combine)) < len(self.combine):
            raise ValueError("`combine` lists a set twice")
        return self


class DataConfig(ConfigSection):
    """The tables of a study, and how they become a cohort."""

    tables: Annotated[tuple[TableConfig, ...], BeforeValidator(_coerce_to_list)] = Field(
        min_length=1, max_length=MAX_TABLES, description="The tables, which are joined by id."
    )
    label: str = Field(description="The column to predict or, with `follow_up`, the diagnosis.")
    continuous: bool | None = Field(
        None,
        description="Whether to predict the label by regression, as for age. By default, "
        "if it has many distinct numbers and the study has no `classes` or `tasks`.",
    )
    id: KeyList | None = Field(
        None,
        description="The row id: a column, several, or `{column, pattern}`. Inferred by default.",
    )
    subject: KeyConfig | None = Field(
        None,
        description="The subject id: a column, or `{column, pattern}`. A subject stays on one side "
        "of every split. By default an inferred column, or else the row id.",
    )
    family: NameList | None = Field(
        None,
        description="Columns whose values relatives share, who then stay on one side of every "
        "split. By default, any column of codes whose rows share measurements; `[]` is none.",
    )
    classes: dict[str, Condition] = Field(
        {}, description="Derived classes, each from label values or a range such as `{above: 0}`."
    )
    where: dict[str, Condition] = Field(
        {}, description="Keep the rows that meet a condition on each of these columns."
    )
    missing: CodeList = Field(
        (),
        description="Missing-value codes, besides empty cells and `NA`: `-9999` for every column, "
        "`COLUMN=99` or `{COLUMN: [88, 99]}` for a column or pattern. Inferred codes are added.",
    )
    not_missing: CodeList = Field(
        (),
        description="Values that are not missing, in the same form: a category such as `NA`, or a "
        "measurement such as `COLUMN=99`. `COLUMN=*` infers no code and no second unit.",
    )
    features: dict[str, FeatureSetConfig] = Field(
        {},
        max_length=MAX_FEATURE_SETS,
        description="Named sets of columns, each searched on the same splits, or one list. By "
        "default, the brain regions if there are any, and otherwise every column that is safe.",
    )
    include: NameList = Field(
        (), description="Columns to use as features on top of the defaults, such as `MMSE`."
    )
    exclude: NameList = Field(
        (), description="Names or patterns of columns that are never features."
    )
    time: TimeConfig | None = Field(
        None, description="The time of each visit. By default, an inferred column."
    )
    follow_up: FollowUpConfig | None = Field(
        None, description="Derive CN, sMCI, cMCI and AD from later diagnoses: `true`, or options."
    )
    visits: Literal["baseline", "all"] | None = Field(
        None,
        description="Use each subject's first visit, or all. By default `baseline` with "
        "`follow_up` or ADNI tables, and otherwise `all`.",
    )
    quality: Literal["usable", "pass", "any"] = Field(
        "usable",
        description="Which of ADNI's scans to keep: all but those rated as failed, only those "
        "rated `Pass`, or any.",
    )
    site: str | None = Field(None, description="The column that names the site or scanner.")
    possible_sites: (
        Annotated[tuple[KeyConfig | tuple[str, ...], ...], BeforeValidator(_coerce_to_list)] | None
    ) = Field(
        None,
        description="Further groupings within which a verdict must hold: each a column, "
        "`{column, pattern}` or a list of indicator columns. Inferred by default; `[]` is none.",
    )
    harmonize: bool = Field(
        False, description="Remove site effects with ComBat, inside each fold. Needs `site`."
    )
    head_size: bool | str = Field(
        False,
        description="Correct volumes for head size inside each fold: `true` to use the "
        "intracranial volume, or a column.",
    )
    confounds: NameList = Field(
        (), description="Columns to regress out of the features, inside each fold."
    )
    describe: NameList | None = Field(
        None,
        description="Columns for the table of groups. By default age, sex and the usual clinical "
        "scores that are present.",
    )

    @field_validator("features", mode="before")
    @classmethod
    def _name_listed_features(cls, value: Any) -> Any:
        value = [value] if isinstance(value, str) else value
        if not isinstance(value, list | tuple):
            return {} if value is None else value
        if all(name in BUILTIN_FEATURE_SETS for name in value):
            return {name: [name] for name in value}
        return {"selected": value}

    @field_validator("follow_up", mode="before")
    @classmethod
    def _parse_follow_up(cls, value: Any) -> Any:
        return ({} if value else None) if isinstance(value, bool) else value

    @field_validator("features")
    @classmethod
    def _add_builtin_parts(cls, sets: dict[str, FeatureSetConfig]) -> dict[str, FeatureSetConfig]:
        """Add the built-in sets that `combine` refers to, and check the other parts."""
        parts = [part for config in sets.values() for part in config.combine or ()]
        sets = sets | {
            part: FeatureSetConfig(columns=(part,))
            for part in parts
            if part in BUILTIN_FEATURE_SETS and part not in sets
        }
        plain = [name for name, config in sets.items() if config.columns and name != CONFOUNDS_SET]
        for part in (part for part in parts if part not in plain):
            advice = suggest_name(part, plain)
            raise ValueError(f"`combine` lists {part!r}, which is not a set of columns. {advice}")
        return sets

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        harmonized = self.harmonize or any(config.harmonize for config in self.features.values())
        if harmonized and self.site is None:
            raise ValueError("`harmonize` needs `site` (--site), the column that names the site")
        if self.continuous and (self.classes or self.follow_up):
            raise ValueError("a `continuous` label has no `classes` and no `follow_up`")
        return self
