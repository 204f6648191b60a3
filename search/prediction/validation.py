"""External validation: a final model's performance on labelled subjects it was not trained on."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from search.cohort import (
    Cohort,
)
from search.planning.digests import compute_digest
from search.planning.layout import hash_subjects
from search.prediction.targets import TargetPredictor
from search.storage.models import ModelCard
from search.storage.results import ROC_COLUMNS, StoredValidation
from search.tracking import TrackedValidation
from trials.dataset import BoolArray


def describe_criteria(cohort: Cohort, rows: pd.Index) -> dict[str, str]:
    """Return the inclusion criteria that the cohort's `rows` fail, or give no value for."""

    def count_rows(masks: Mapping[str, BoolArray]) -> str:
        counts = {name: mask[rows].sum() for name, mask in masks.items()}
        return "; ".join(
            f"{name} in {n:,} of {len(rows):,} rows" for name, n in counts.items() if n
        )

    unchecked = {f"{name} is missing": mask for name, mask in cohort.unchecked_criteria.items()}
    return {
        "failed_criteria": count_rows(cohort.failed_criteria),
        "unchecked_criteria": count_rows(unchecked),
    }


def validate_model(
    predictor: TargetPredictor,
    cohort: Cohort,
    scored: pd.DataFrame,
    sites: pd.Series | None,
    new_sites: str,
) -> StoredValidation:
    """Return the metrics overall and by site. `scored` and `sites` are indexed by `cohort` row."""
    card, groups = predictor.card, [("all", "", scored)]
    if sites is not None:
        by_site = scored.groupby(sites.fillna("(blank)"))
        groups += [("site", str(site), rows) for site, rows in by_site]
    metadata = {
        "task": card.task,
        "features": card.features,
        "table": ", ".join(map(str, cohort.sources["table"])),
        "new_sites": new_sites,
        "synthetic": card.synthetic or cohort.synthetic,
    }
    metrics, roc_points = [], []
    for variable, level, rows in groups:
        subjects = hash_subjects(cohort.subjects[rows.index])
        group = {"variable": variable, "level": level}
        sizes = {"subjects": len(np.unique(subjects)), "rows": len(rows)}
        metrics.append(
            metadata
            | describe_criteria(cohort, rows.index)
            | group
            | sizes
            | dict(predictor.compute_metrics(rows, subjects))
        )
        roc_points += [(variable, level, *point) for point in predictor.compute_roc_rows(rows)]
    labels, scores = predictor.extract_labels_and_scores(scored)
    identity = [scored["id"].tolist(), labels.tolist(), scores.round(9).tolist()]
    return StoredValidation(
        compute_digest([card.task, card.features, *identity]),
        pd.DataFrame(metrics),
        pd.DataFrame(roc_points, columns=["variable", "level", *ROC_COLUMNS]),
    )


def get_overall_tables(
    card: ModelCard, validation: StoredValidation
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the single row of metrics and the ROC points that cover all subjects."""
    metrics, roc = validation.metrics, validation.roc
    columns = ["task", "features", *metrics.loc[:, card.metric :], "subjects", "rows"]
    return metrics[columns][:1], roc.loc[roc["variable"] == "all", list(ROC_COLUMNS)]


def build_tracked_validation(
    predictor: TargetPredictor, cohort: Cohort, scored: pd.DataFrame, validation: StoredValidation
) -> TrackedValidation:
    """Return the validation as it is logged to MLflow."""
    card = predictor.card
    metrics, roc = get_overall_tables(card, validation)
    synthetic = card.synthetic or cohort.synthetic
    confusion, roc_png = predictor.build_artifacts(scored, synthetic)
    return TrackedValidation(
        key=validation.key,
        task=card.task,
        features=card.features,
        classes=card.classes,
        tables=tuple(map(str, cohort.sources["table"])),
        synthetic=synthetic,
        metrics=metrics.select_dtypes("number").iloc[0].dropna().astype(float).to_dict(),
        roc=roc,
        confusion=confusion,
        roc_png=roc_png,
        predictions=scored,
        criteria={
            name: text for name, text in describe_criteria(cohort, scored.index).items() if text
        },
    )
