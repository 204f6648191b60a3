"""Convert what earlier formats stored to the current one, in memory. No file is changed.

These functions work on stored names, so they do not follow renamed classes or fields. A document
keeps the `format_version` that it was written with. `format_1` converts the result tables.

Format 2 stored a blend of candidates in place of a single one, and added regression.
Format 3 added `target_type`, and replaced a model's `threshold` by `offset`, its negative.
"""

from pathlib import Path
from typing import Any

import numpy as np
import pydantic_core

from search.config.messages import StudyError
from search.storage.schema import FORMAT_VERSION, FORMAT_VERSION_KEY

type Document = dict[str, Any]
type Arrays = dict[str, np.ndarray]

SHIFTED_ESTIMATOR_NOTICE = (
    "An earlier neurofold shifted the outputs of this study's custom estimator by a constant, so "
    "its predictions and metrics can differ widely from scikit-learn's. The stored numbers are "
    "kept. Run the study again to remove the shift."
)

# Format 1 stored no type tags: a model's family and classifier implied them.
_PROJECTION_TAGS = {
    "none": "Identity",
    "pca": "PCAProjection",
    "lle": "LLEProjection",
    "isomap": "IsomapProjection",
    "pgdm_isomap": "IsomapProjection",
}
_SCORER_TAGS = {"lda": "LdaScorer", "gaussian_svm": "GaussianScorer"}
_BRANCH, _HEAD = "pipeline.branches.0", "pipeline.branches.0.heads.0"
_MOVED_PATHS = {
    "placement": f"{_BRANCH}.placement",
    "n_dimensions": f"{_HEAD}.n_dimensions",
    "scorer": f"{_HEAD}.scorer",
    "scale": f"{_HEAD}.weight",
    "slope": "pipeline.calibration",
}


def read_document(path: Path) -> Document:
    """Parse a versioned JSON file. A later format is rejected before any other key is read."""
    document = pydantic_core.from_json(path.read_bytes())
    if (version := document[FORMAT_VERSION_KEY]) > FORMAT_VERSION:
        raise StudyError(
            f"{path.parent} was written by a later neurofold (format {version}; this release "
            f"reads up to {FORMAT_VERSION}). Upgrade to open it."
        )
    return document


def has_comparable_settings(format_version: int) -> bool:
    """Return whether that format resolved a study's default options as the current one does."""
    return format_version >= 2


def upgrade_manifest(manifest: Document) -> Document:
    """Return the content of `manifest.json` in the current format."""
    version = manifest["format_version"]
    if version < 2:
        manifest = manifest | {"primary_method": "search"}
    if version < 3:
        searches = list(map(_add_target_type, manifest["searches"]))
        manifest = manifest | {"searches": searches, "analysis": ""}
        if _has_custom_learner(manifest["study"]):
            manifest["notices"] = [SHIFTED_ESTIMATOR_NOTICE, *manifest.get("notices", ())]
    return manifest


def upgrade_model(card: Document, arrays: Arrays) -> tuple[Document, Arrays]:
    """Return the contents of `model.json` and `arrays.npz` in the current format."""
    version = card["format_version"]
    if version < 2:
        card, arrays = _convert_to_blend(card, arrays)
    if version < 3:
        card, arrays = _add_target_type(card), _convert_thresholds(arrays)
    return card, arrays


def _has_custom_learner(study: Document) -> bool:
    feature_sets = study["data"].get("features", {}).values()
    spaces = (item.get("space") or {} for item in (study, *feature_sets) if isinstance(item, dict))
    grids = (grid for space in spaces for grid in (space.get("classifiers") or {}).values())
    return any("estimator" in grid for grid in grids)


def _add_target_type(record: Document) -> Document:
    return record | {"target_type": "classification" if record["classes"] else "regression"}


def _convert_thresholds(arrays: Arrays) -> Arrays:
    converted = {}
    for path, array in arrays.items():
        if path == "threshold" or path.endswith(".pipeline.threshold"):
            path, array = path.removesuffix("threshold") + "offset", np.asarray(-array)
        converted[path] = array
    return converted


def _convert_to_blend(card: Document, arrays: Arrays) -> tuple[Document, Arrays]:
    """Return a single candidate as a model of one part, one branch and one head."""
    part = {}
    for path, array in arrays.items():
        match path.split("."):
            case ["pipeline", step, *rest] if step in _MOVED_PATHS:
                path = ".".join([_MOVED_PATHS[step], *rest])
        part[path] = array
    part |= {
        "factor": np.array(1.0),
        "pipeline.branches": np.array(1),
        f"{_BRANCH}.heads": np.array(1),
        f"{_BRANCH}.placement.projection": np.array(_PROJECTION_TAGS[card["family"]]),
        f"{_HEAD}.scorer": np.array(_SCORER_TAGS.get(card["classifier"], "LinearScorer")),
    }
    arrays = {f"parts.0.{path}": array for path, array in part.items()} | {
        "parts": np.array(1),
        "threshold": part["pipeline.threshold"],
        "calibration": part["pipeline.calibration"],
    }
    nested = {f"nested{suffix}": card[f"nested_auc{suffix}"] for suffix in ("", "_low", "_high")}
    blend = {"method": "search", "metric": "auc", "weights": {card["family"]: 1.0}}
    return card | nested | blend, arrays
