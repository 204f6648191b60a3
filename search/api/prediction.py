"""Score new subjects and, if they have labels, validate the model on them. Ray is not started."""

import csv
import glob
import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd

from search.api.publishing import log_validation
from search.cohort import Cohort, load_new_subjects
from search.config.data import DataConfig
from search.config.messages import StudyError
from search.planning.layout import FeatureLayout, format_sites
from search.prediction import (
    SiteAlignment,
    check_new_sites_option,
    find_new_site_rows,
    read_final_model,
    score_table,
)
from search.prediction.prevalence import Prevalence
from search.prediction.targets import PREDICTOR_TYPES, TargetPredictor, create_predictor
from search.prediction.training import (
    TrainingOverlap,
    can_identify_by_features,
    find_training_overlap,
    load_training_cohort,
    read_held_out_outputs,
    read_training_subjects,
)
from search.prediction.validation import (
    build_tracked_validation,
    describe_criteria,
    get_overall_tables,
    validate_model,
)
from search.storage.directory import Manifest
from search.storage.files import format_csv, write_file
from search.storage.results import (
    StoredValidation,
    load_results,
    read_finished_study,
    write_validation,
)
from search.terminal import SYNTHETIC_WARNING, Terminal, format_class_sizes
from search.tracking import Tracker
from trials.dataset import NewSitePolicy
from trials.targets import TARGET_TYPES

type TableSource = str | os.PathLike[str] | pd.DataFrame

_SHARED_COLUMNS_PATTERN = "id|warning|in_training|related_to_training|label|synthetic"


@dataclass(frozen=True, eq=False)
class Prediction:
    """The result of `predict`. docs/prediction.md gives the columns.

    Attributes
    ----------
    predictions : pandas.DataFrame
        One row for each scan.
    notices : tuple of str
        The messages that `neurofold predict` prints.
    validation : pandas.DataFrame
        One row of metrics with their 95% intervals; empty without enough labelled new subjects.
    roc : pandas.DataFrame
        The points of the validation's ROC curves, if it has any.
    """

    predictions: pd.DataFrame
    notices: tuple[str, ...]
    validation: pd.DataFrame = field(default_factory=pd.DataFrame)
    roc: pd.DataFrame = field(default_factory=pd.DataFrame)


def predict(
    folder: str | Path,
    tables: TableSource | Sequence[TableSource],
    *,
    task: str | None = None,
    features: str | None = None,
    new_sites: NewSitePolicy | None = None,
    prevalence: Prevalence | None = None,
    trust: Sequence[str] = (),
    validation: bool = True,
    mlflow: bool = True,
) -> Prediction:
    """Apply a study's final model to new subjects, and validate it on those that have labels.

    This is a research tool, not a diagnostic device.

    Parameters
    ----------
    folder : str or pathlib.Path
        A finished study directory. A validation is stored in it and added to its report.
    tables : path or pandas.DataFrame, or a sequence of them
        The new subjects, in any form that `run` reads.
    task, features, new_sites, prevalence, trust
        As in `load_model`.
    validation : bool, default True
        Whether to validate the model on labelled rows. If False, nothing is stored or logged.
    mlflow : bool, default True
        Whether to log a validation to MLflow.

    Returns
    -------
    Prediction
        The predictions, the notices and any validation.

    Examples
    --------
    >>> result = predict("demo", "new_subjects.csv", mlflow=False)  # doctest: +SKIP
    >>> result.predictions[["id", "predicted", "warning"]]  # doctest: +SKIP
    """
    directory = Path(folder)
    manifest, study = read_finished_study(directory)
    model = read_final_model(directory, manifest, task, features, trust)
    check_new_sites_option(new_sites, model)
    card, layout, predictor = model.card, model.card.layout, create_predictor(model, prevalence)
    training_subjects = read_training_subjects(directory, manifest, card)
    sources = _resolve_sources(tables)
    training = load_training_cohort(study, layout, training_subjects)
    kinship_columns = list(training.kinship_codes) if training else []
    training_table = training.table if training else None
    cohort = load_new_subjects(
        study.data, sources, layout.columns, layout.levels, kinship_columns, training_table
    )
    if len(cohort.table) == 0:
        raise StudyError("The table has no rows.")

    labels, is_labelled = predictor.encode_labels(cohort)
    subject_codes = pd.factorize(cohort.subjects)[0]
    alignment = SiteAlignment(new_sites, subject_codes, predictor.find_controls(labels))
    scored = score_table(model, cohort.table, alignment, labels, prevalence)
    scored = scored.reset_index(drop=True)
    scored.insert(0, "id", cohort.ids)
    match_ids = manifest.has_ids and cohort.has_ids
    overlap = find_training_overlap(training_subjects, training, cohort, layout, match_ids)
    scored["in_training"] = overlap.in_training
    if (is_related := overlap.is_suspected | overlap.is_relative).any():
        scored["related_to_training"] = is_related
    if has_labels := (cohort.labels != "").any():
        predictor.add_labels(scored, cohort, labels)
    else:
        scored = scored.drop(columns=list(predictor.label_outputs))
    if card.synthetic or cohort.synthetic:
        scored["synthetic"] = True

    notices = [
        *_iter_notices(predictor, cohort, scored),
        *_iter_overlap_notices(overlap, training, cohort),
        *_restore_held_out_outputs(directory, predictor, scored, overlap),
    ]
    applied_policy = ""
    if (site_codes := layout.extract_features(cohort.table).sites) is not None:
        masks = [find_new_site_rows(part, site_codes) for part in model.parts if part.layout.site]
        if (is_new := np.any(masks, axis=0)).any():
            applied_policy, names = str(new_sites), format_sites(cohort.table[layout.site][is_new])
            notices.append(
                f"{is_new.sum():,} rows are from new sites, treated by `{new_sites}`: {names}."
            )
    elif new_sites is not None:
        notices.append(f"new_sites={new_sites!r} has no effect: the model does not harmonise.")
    if not (has_labels and validation):
        return Prediction(scored, tuple(notices))

    if len(unknown_labels := cohort.labels[~is_labelled & (cohort.labels != "")]):
        notices.append(
            f"{len(unknown_labels)} rows are not validated, as their label is no class of the "
            f"model: {', '.join(sorted(set(unknown_labels))[:8])}."
        )
    is_tested = is_labelled & ~overlap.in_training & ~is_related
    counts = predictor.count_subjects(labels[is_tested], cohort.subjects[is_tested])
    sizes, requirement = (
        format_class_sizes(counts, counts.values()),
        predictor.validation_requirement,
    )
    if min(counts.values()) < predictor.min_subjects:
        notices.append(f"No validation: it needs {requirement}, and has {sizes}.")
        return Prediction(scored, tuple(notices))
    notices.append(f"Validated on {sizes} who were not in training.")
    notices += _iter_criteria_notices(**describe_criteria(cohort, scored.index[is_tested]))
    if not match_ids and not can_identify_by_features(training_subjects, len(layout.features)):
        notices.append("Without ids, subjects who were in training could not be recognised.")
    with Tracker() if mlflow else nullcontext() as tracker:
        sites = _read_sites(study.data, sources, layout, cohort)
        stored = validate_model(predictor, cohort, scored[is_tested], sites, applied_policy)
        notices.append(_store_validation(directory, manifest, stored))
        if tracker is not None:
            tracked = build_tracked_validation(predictor, cohort, scored[is_tested], stored)
            notices.append(log_validation(tracker, directory, tracked))
    return Prediction(scored, tuple(notices), *get_overall_tables(card, stored))


def _resolve_sources(tables: TableSource | Sequence[TableSource]) -> list[Path | pd.DataFrame]:
    sources = [tables] if isinstance(tables, str | os.PathLike | pd.DataFrame) else tables
    return [item if isinstance(item, pd.DataFrame) else Path(item).absolute() for item in sources]


def _iter_notices(
    predictor: TargetPredictor, cohort: Cohort, scored: pd.DataFrame
) -> Iterator[str]:
    card = predictor.card
    if "synthetic" in scored:
        yield SYNTHETIC_WARNING
    yield (
        f"Model for {card.task} ({card.features}): {card.description}; nested "
        f"{TARGET_TYPES[card.target_type].metric_title} {card.nested:.3f} ({card.nested_low:.3f} "
        f"to {card.nested_high:.3f}). For research, not for diagnosis."
    )
    yield predictor.describe_outputs()
    yield from cohort.notices
    yield from predictor.iter_skill_notices()
    for reason, n_rows in cohort.excluded_rows.value_counts("reason").items():
        yield f"{n_rows} rows excluded: {reason}."
    if n_warned := (scored["warning"] != "").sum():
        yield f"{n_warned} of {len(scored)} rows have a warning: their scores are unreliable."


def _iter_overlap_notices(
    overlap: TrainingOverlap, training: Cohort | None, cohort: Cohort
) -> Iterator[str]:
    if n_rows := overlap.in_training.sum():
        yield f"{n_rows} rows are of subjects who were in training."
    consequence = "They are marked `related_to_training`, and are not validated."
    if n_rows := overlap.is_suspected.sum():
        yield (
            f"{n_rows} more rows are probably of training subjects, given the table's other rows. "
            f"{consequence}"
        )
    if n_rows := overlap.is_relative.sum():
        columns = ", ".join(map(repr, cohort.kinship_codes))
        yield f"{n_rows} rows are of relatives of training subjects, by {columns}. {consequence}"
    if training is None:
        yield (
            "The study directory's tables no longer contain the training rows, so relatives, and "
            "near duplicates under new ids, could not be detected."
        )
    elif absent := [name for name in training.kinship_codes if name not in cohort.kinship_codes]:
        yield (
            f"The tables lack {', '.join(map(repr, absent))}, so relatives of training subjects "
            "could not be detected by it."
        )


def _restore_held_out_outputs(
    directory: Path, predictor: TargetPredictor, scored: pd.DataFrame, overlap: TrainingOverlap
) -> list[str]:
    """Replace the training rows' in-sample `label_outputs` in place, and return the notices."""
    notices, rows = [], overlap.in_training
    if not (
        rows.any() and (columns := scored.columns.intersection(predictor.label_outputs).tolist())
    ):
        return []
    labels = scored["label"].to_numpy()
    held_out = read_held_out_outputs(directory, predictor.card, overlap.training_ids, labels)
    for column in columns:
        n_removed = (rows & scored[column].notna() & held_out[column].isna()).sum()
        scored.loc[rows, column] = held_out[column]
        notices.append(
            f"A training subject's `{column}` is the study's held-out one; their other outputs "
            "are the final model's."
        )
        if n_removed:
            notices.append(
                f"`{column}` is blank in {n_removed} rows of training subjects, as the study held "
                "out no such scan with that label."
            )
    return notices


def _iter_criteria_notices(failed_criteria: str, unchecked_criteria: str) -> Iterator[str]:
    if failed_criteria:
        yield (
            f"The validation is outside the study's inclusion criteria: {failed_criteria}. Use "
            "--no-validation to score such rows without storing a validation."
        )
    if unchecked_criteria:
        yield f"Some inclusion criteria could not be checked: {unchecked_criteria}."


def _read_sites(
    data: DataConfig, sources: Sequence[Path | pd.DataFrame], layout: FeatureLayout, cohort: Cohort
) -> pd.Series | None:
    """Return each row's site, or None if the study or the tables have no site column."""
    if data.site is None:
        return None
    with_sites = cohort
    if data.site not in cohort.table:
        # Loaded separately, because a scan is scored even if the table of sites lacks it.
        try:
            levels = {**layout.levels, data.site: ()}
            with_sites = load_new_subjects(data, sources, (*layout.columns, data.site), levels)
        except StudyError:
            return None
    sites = with_sites.table[data.site].set_axis(with_sites.ids)
    return sites.reindex(cohort.ids).reset_index(drop=True)


def _store_validation(directory: Path, manifest: Manifest, validation: StoredValidation) -> str:
    """Write the validation and the report, and return a notice of the outcome."""
    from search.report import write_report  # slow to import, and seldom needed

    try:
        path = write_validation(directory, manifest, validation)
    except StudyError as error:
        return f"The validation is not stored. {error}"
    try:
        write_report(load_results(directory))
    except StudyError as error:
        return f"The validation is stored in {path}, but is not in the report. {error}"
    return f"The validation is stored in {path}, and shown in report.html."


def show_prediction(prediction: Prediction, output_path: Path | None) -> None:
    """Write the table to `output_path`, or else alone to standard output, for piping."""
    if output_path is None:
        sys.stdout.write(format_csv(prediction.predictions))
    else:
        write_file(output_path, format_csv(prediction.predictions))
    terminal = Terminal(stderr=output_path is None)
    for notice in prediction.notices:
        terminal.print_line(notice)
    for _, row in prediction.validation.iterrows():
        for metric in (name for name in row.index if f"{name}_low" in row):
            interval = f"95% interval {row[f'{metric}_low']:.3f} to {row[f'{metric}_high']:.3f}"
            terminal.print_line(f"  {metric:<18} {row[metric]:.3f}  ({interval})")
    if output_path is not None:
        terminal.print_line(f"Wrote {len(prediction.predictions):,} predictions to {output_path}")


def check_output_path(path: Path, tables: Sequence[Path]) -> None:
    """Raise StudyError if `path` exists and is not an earlier prediction with no added column."""
    if not path.exists():
        return
    matches = [Path(name) for table in tables for name in glob.glob(str(table))]  # noqa: PTH207
    if any(table.exists() and table.samefile(path) for table in (*tables, *matches)):
        raise StudyError(f"{path} is one of the tables to score. Give another --out.")
    if not (path.is_file() and _is_prediction_file(path)):
        raise StudyError(f"{path} exists, and is not an earlier prediction. Give another --out.")


def _is_prediction_file(path: Path) -> bool:
    with path.open(encoding="utf-8", errors="replace", newline="") as file:
        header = file.readline(csv.field_size_limit())
    for predictor in PREDICTOR_TYPES.values():
        if header.startswith(predictor.output_header):
            pattern = f"{_SHARED_COLUMNS_PATTERN}|{predictor.output_pattern}"
            return all(
                re.fullmatch(pattern, name, re.DOTALL) for name in next(csv.reader([header]))
            )
    return False
