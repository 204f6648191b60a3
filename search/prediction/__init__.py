"""Score new rows with a final model. Every interface uses these functions, so they all agree."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, get_args

import numpy as np
import pandas as pd

from search.config.messages import StudyError, format_flag
from search.config.options import suggest_name
from search.planning.layout import format_sites
from search.prediction.prevalence import Prevalence
from search.prediction.targets import create_predictor
from search.storage.directory import Manifest
from search.storage.models import FinalModel, ModelPart
from trials.dataset import BoolArray, FeatureData, FloatArray, IntArray, NewSitePolicy
from trials.preprocessing import MIN_ALIGNMENT_SUBJECTS, align_new_sites, flag_small_sites
from trials.preprocessing.correction import MIN_SITE_ROWS

CHUNK_CELLS = 2**18
MAX_MISSING_SHARE = 0.2
MAX_LISTED_NAMES = 5


class PartInput(NamedTuple):
    """Some rows as one part of a model reads them."""

    feature_data: FeatureData
    rows: FloatArray  # (n_rows, n_columns), preprocessed


@dataclass(frozen=True, eq=False)
class SiteAlignment:
    """The policy for sites that a harmonised model was not trained on, and its per-row inputs."""

    new_sites: NewSitePolicy | None
    subjects: IntArray
    controls: BoolArray


def read_final_model(
    directory: Path,
    manifest: Manifest,
    task: str | None,
    features: str | None,
    trust: Iterable[str] = (),
) -> FinalModel:
    """Return the model of `task` and `features`; by default, the only task's first feature set."""
    tasks = list(dict.fromkeys(search.task for search in manifest.searches))
    if task is None and len(tasks) > 1:
        flags = " or ".join(format_flag("task", name) for name in tasks)
        raise StudyError(f"The study has several tasks. Pick one with {flags}.")
    task = task or tasks[0]
    if task not in tasks:
        raise StudyError(f"The study has no task {task!r}. {suggest_name(task, tasks)}")
    paths = {search.features: search.model for search in manifest.searches if search.task == task}
    features = features or next(iter(paths))
    if features not in paths:
        suggestion = suggest_name(features, paths)
        raise StudyError(f"The study has no feature set {features!r}. {suggestion}")
    trusted = [trust] if isinstance(trust, str) else list(trust)
    return FinalModel.read(directory / paths[features], trusted)


def score_table(
    model: FinalModel,
    table: pd.DataFrame,
    alignment: SiteAlignment,
    labels: np.ndarray,
    prevalence: Prevalence | None,
) -> pd.DataFrame:
    """Return `ModelCard.output_columns` for each row of `table`, with its index.

    `labels` are the true values, for outputs that use them, as `TargetPredictor` encodes them.
    """
    scores, warnings = [], []
    for chunk in preprocess_in_chunks(model, table, alignment):
        scores.append(score_chunk(model, chunk))
        warnings.append(build_row_warnings(model, chunk))
    outputs = create_predictor(model, prevalence).compute_outputs(np.concatenate(scores), labels)
    columns = zip(model.card.output_columns, [*outputs, np.concatenate(warnings)], strict=True)
    return pd.DataFrame(dict(columns), index=table.index)


def preprocess_in_chunks(
    model: FinalModel, table: pd.DataFrame, alignment: SiteAlignment
) -> Iterator[list[PartInput]]:
    """Yield each part's input in chunks of rows, since scoring needs far more memory than rows."""

    def preprocess_parts(rows: pd.DataFrame) -> list[PartInput]:
        return [_preprocess_part(model, part, rows, alignment) for part in model.parts]

    chunk_size = max(1, CHUNK_CELLS // len(model.card.layout.features))
    chunks = [slice(start, start + chunk_size) for start in range(0, len(table), chunk_size)]
    if len(chunks) == 1:
        yield preprocess_parts(table)
    elif model.card.layout.site is None:
        yield from (preprocess_parts(table.iloc[chunk]) for chunk in chunks)
    else:
        inputs = preprocess_parts(table)  # a new site's shift is estimated from all of its rows
        for indices in (np.arange(len(table))[chunk] for chunk in chunks):
            yield [PartInput(data.take(indices), rows[indices]) for data, rows in inputs]


def score_chunk(model: FinalModel, chunk: Sequence[PartInput]) -> FloatArray:
    """Return the model's scores, shape (n_rows, n_scores), without its offset."""
    first, *others = (
        part.pipeline.score_preprocessed(part_input.rows) * part.factor
        for part, part_input in zip(model.parts, chunk, strict=True)
    )
    return sum(others, first)


def check_new_sites_option(new_sites: NewSitePolicy | None, model: FinalModel) -> None:
    """Raise StudyError unless `new_sites` is None or a policy that `model` supports."""
    if new_sites is not None and new_sites not in (valid := get_args(NewSitePolicy)):
        raise StudyError(f"`new_sites` cannot be {new_sites!r}. {suggest_name(new_sites, valid)}")
    if new_sites == "controls" and create_predictor(model).control_class is None:
        raise StudyError(
            f"new_sites='controls' needs a control class, but {model.card.task} is a "
            f"{model.card.target_type} target. Choose `all` or `as_is`."
        )


def find_new_site_rows(part: ModelPart, sites: IntArray) -> BoolArray:
    """Return a mask of the site codes for which a harmonised part has no shift."""
    correction, layout = part.pipeline.preprocessor.correction, part.layout
    assert correction is not None
    assert layout.site is not None
    known = correction.known_sites
    return ~np.isin(sites, range(len(layout.levels[layout.site])) if known is None else known)


def _preprocess_part(
    model: FinalModel, part: ModelPart, table: pd.DataFrame, alignment: SiteAlignment
) -> PartInput:
    """Preprocess `table`, and align its new sites as `alignment` requests."""
    feature_data, preprocessor = part.layout.extract_features(table), part.pipeline.preprocessor
    rows, sites = preprocessor.transform(feature_data), feature_data.sites
    if sites is None or alignment.new_sites == "as_is":
        return PartInput(feature_data, rows)
    if not (is_new := find_new_site_rows(part, sites)).any():
        return PartInput(feature_data, rows)
    site_names, predictor = table[part.layout.site], create_predictor(model)
    if alignment.new_sites is None:
        raise StudyError(
            "The model harmonises sites, and does not know the shift of "
            f"{format_sites(site_names[is_new])}: training had fewer than {MIN_SITE_ROWS} rows "
            "from there. Choose how to estimate it with --new-sites (`new_sites` in Python and "
            f"MLflow): {predictor.describe_site_policies()}; `as_is` assumes no shift."
        )
    controls = alignment.controls if alignment.new_sites == "controls" else None
    if controls is not None and preprocessor.control_means is None:
        raise StudyError(
            "new_sites='controls' needs the training controls' means, which this model's release "
            "did not store. Run its study again, or choose `all` or `as_is`."
        )
    is_used = np.ones_like(is_new) if controls is None else controls
    if (is_small := is_new & flag_small_sites(sites, alignment.subjects, is_used)).any():
        subjects = "subjects"
        if controls is not None:
            subjects += f" whose {part.layout.label!r} is {predictor.control_class}"
        raise StudyError(
            f"A new site's shift needs {MIN_ALIGNMENT_SUBJECTS} {subjects}, and these sites have "
            f"fewer: {format_sites(site_names[is_small])}. Pass all of a site's rows together, "
            "omit these sites, or choose another `new_sites`."
        )
    aligned = align_new_sites(
        preprocessor, rows, is_new, feature_data, alignment.subjects, controls
    )
    return PartInput(feature_data, aligned)


def build_row_warnings(model: FinalModel, chunk: Sequence[PartInput]) -> np.ndarray:
    """Return each row's warnings, joined by semicolons or empty, shape (n_rows,)."""
    predictor = create_predictor(model)
    initial = "" if predictor.has_skill else predictor.no_skill_row_warning
    warnings = np.full(len(chunk[0].rows), initial, dtype=object)
    for part, part_input in zip(model.parts, chunk, strict=True):
        prefix = f"in {part.features}, " if model.card.layout.parts else ""
        for index, message in _iter_row_warnings(part, *part_input):
            warnings[index] += f"{'; ' if warnings[index] else ''}{prefix}{message}"
    return warnings


def _iter_row_warnings(
    part: ModelPart, feature_data: FeatureData, rows: FloatArray
) -> Iterator[tuple[int, str]]:
    """Yield the row index and the message of each reason that makes a score unreliable."""
    layout, preprocessor = part.layout, part.pipeline.preprocessor
    is_outlier = preprocessor.encoder.flag_outliers(feature_data.features.values)
    for index, names in _format_flagged_columns(is_outlier, layout.features):
        yield (
            index,
            f"outlier in {names}, imputed or clipped to the training range: check the units",
        )

    if preprocessor.correction is not None:
        covariates = [*filter(None, [layout.head_size]), *layout.confounds]
        is_outside = preprocessor.correction.covariates.flag_out_of_range(feature_data)
        for index, names in _format_flagged_columns(is_outside, covariates):
            yield index, f"{names} outside the training range, where no correction is known"

    category_codes = {
        column_names[column]: data.values[:, column]
        for column_names, data in (
            (layout.features, feature_data.features),
            (layout.confounds, feature_data.confounds),
        )
        if data is not None
        for column in np.flatnonzero(data.is_category)
    }
    for name, codes in category_codes.items():
        listed = ", ".join(layout.levels[name][:MAX_LISTED_NAMES])
        for index in np.flatnonzero(codes == len(layout.levels[name])).tolist():
            yield index, f"{name} is none of the training values ({listed})"

    is_novel, furthest_columns = part.novelty_thresholds.flag_rows(rows)
    source_columns = preprocessor.source_columns
    for index in np.flatnonzero(is_novel).tolist():
        column = furthest_columns[index]
        furthest = f"{layout.features[source_columns[column]]}: {rows[index, column]:+.0f} SD"
        yield index, f"far from the training cohort ({furthest}): check the units and the scan"

    missing_shares = np.isnan(feature_data.features.values).mean(axis=1)
    for index in np.flatnonzero(missing_shares > MAX_MISSING_SHARE).tolist():
        yield index, f"{missing_shares[index]:.0%} of the features are missing, and were imputed"


def _format_flagged_columns(flags: BoolArray, names: Sequence[str]) -> Iterator[tuple[int, str]]:
    for index in np.flatnonzero(flags.any(axis=1)).tolist():
        columns = np.flatnonzero(flags[index])
        listed = ", ".join(names[column] for column in columns[:MAX_LISTED_NAMES])
        n_omitted = len(columns) - MAX_LISTED_NAMES
        yield index, f"{listed} and {n_omitted:,} more" if n_omitted > 0 else listed
