"""Stored names are explicit, complete, and independent of Python names."""

import json
from dataclasses import dataclass, fields, is_dataclass
from typing import get_args, get_type_hints

import numpy as np
import pytest
from pydantic import BaseModel

from search.api.classifier import ESTIMATOR_TYPES
from search.prediction.targets import PREDICTOR_TYPES
from search.storage import schema
from search.storage.directory import CohortDigests, Manifest
from search.storage.models import TARGET_FORMATS, FittedModel, ModelCard
from search.storage.serialization import (
    SerializedEstimator,
    flatten_fitted,
    list_step_types,
    rebuild_fitted,
)
from trials.custom import FittedEstimator
from trials.targets import TARGET_TYPES

# The names of format 3. Files depend on them: add entries, but change one only with a migration.
EXPECTED_KEYS_BY_TAG = {
    "Fitted": "calibration link offset parts",
    "OutputLink": "center is_probability",
    "FittedPart": "extent factor pipeline",
    "Extent": "by_column overall",
    "Pipeline": "branches calibration offset preprocessing",
    "Branch": "heads placement",
    "Head": "n_dimensions scorer weight",
    "Placement": "center projection spread",
    "Preprocessing": "control_means correction deviations encoding kept means",
    "Encoding": "bounds categories category_columns medians numeric_columns shares",
    "Bounds": "edges fences slips",
    "Correction": "columns combat covariates medians movable_means sites slopes ties",
    "TiedValues": "mass_columns mass_values steps",
    "Covariates": "deviations encoding is_head_size means ranges",
    "ComBat": "intercepts shifts sites slopes spreads",
    "Identity": "",
    "NormalScores": "quantiles",
    "PCAProjection": "axes offset",
    "LLEProjection": "coordinates n_neighbors reference reg",
    "IsomapProjection": "axes geodesics mean_squares n_neighbors reference",
    "Reference": "center norms rows weights",
    "LinearScorer": "coefficients intercepts",
    "LdaScorer": "coefficients intercepts",
    "GaussianScorer": "duals intercepts rate support",
    "Forest": "child cut feature roots value",
    "ForeignProjection": "trained",
    "ForeignScorer": "centre n_classes trained",
    "Sealed": "content failure label method n_columns probed requirements rows seed y",
}
EXPECTED_RECORD_KEYS = {
    "ModelCard": "format_version task features target_type classes method weights family "
    "classifier settings metric nested nested_low nested_high synthetic layout "
    "missing prefix bias_line only_mean prevalence",
    "FeatureLayout": "features levels head_size scaled_by_head confounds site uncorrected "
    "harmonized label label_values subject parts",
    "Manifest": "format_version name identity data_hash study versions numerics analysis "
    "primary_method revisions synthetic has_ids input_headers searches notices tables finished",
    "SearchRecord": "task features target_type classes subjects_by_class n_rows n_features "
    "n_candidates outer inner model site parts",
    "Revision": "folder changed",
    "CohortDigests": "rows columns",
}


def find_reachable_fields(*annotations):
    """Return {class name: field names} of each dataclass or model that `annotations` contain."""
    field_names, pending = {}, list(annotations)
    while pending:
        annotation = pending.pop()
        pending += get_args(annotation)
        if annotation is FittedEstimator:
            annotation = SerializedEstimator
        if not isinstance(annotation, type) or annotation.__name__ in field_names:
            continue
        if is_dataclass(annotation):
            names = {field.name for field in fields(annotation)}
        elif issubclass(annotation, BaseModel):
            names = set(annotation.model_fields)
        else:
            continue
        field_names[annotation.__name__] = names
        pending += [get_type_hints(annotation)[name] for name in names]
    return field_names


def test_every_fitted_class_and_field_has_a_stored_name():
    declared = {name: set(stored.keys) for name, stored in schema.FITTED_TYPES.items()}
    assert declared == find_reachable_fields(FittedModel, *list_step_types())


def test_every_json_field_has_a_stored_name():
    declared = {name: set(keys) for name, keys in schema.RECORD_KEYS.items()}
    assert declared == find_reachable_fields(Manifest, ModelCard, CohortDigests)


def test_stored_names_are_pinned():
    assert (schema.FORMAT_VERSION_KEY, schema.FORMAT_VERSION) == ("format_version", 3)
    keys_by_tag = [
        (tag, " ".join(sorted(keys.values()))) for tag, keys in schema.FITTED_TYPES.values()
    ]
    assert sorted(keys_by_tag) == sorted(EXPECTED_KEYS_BY_TAG.items())
    record_keys = {name: " ".join(keys.values()) for name, keys in schema.RECORD_KEYS.items()}
    assert record_keys == EXPECTED_RECORD_KEYS
    unit_names = schema.UNIT_KEYS, schema.UNIT_METADATA, schema.UNIT_SHAPES, schema.UNIT_VALUES
    assert unit_names == ("keys", "about", "shapes{}", "values{}")


@dataclass(frozen=True)
class Renamed:
    new_field: float


def test_class_without_stored_names_is_not_written():
    with pytest.raises(TypeError, match="Renamed has no stored names"):
        dict(flatten_fitted(Renamed(1.0)))


def test_arrays_use_stored_names(monkeypatch):
    stored_type = schema.StoredType("Original", {"new_field": "old_key"})
    monkeypatch.setitem(schema.FITTED_TYPES, "Renamed", stored_type)
    arrays = dict(flatten_fitted(Renamed(1.5), "step"))
    np.testing.assert_equal(arrays, {"step": "Original", "step.old_key": 1.5})
    assert rebuild_fitted(Renamed, arrays, "step") == Renamed(1.5)


def test_nested_json_uses_stored_names(monkeypatch):
    monkeypatch.setitem(schema.RECORD_KEYS, "Renamed", {"new_field": "old_key"})
    document = json.loads(schema.dump_record({"name": (Renamed(1.5),)}))
    assert document == {"name": [{"old_key": 1.5}]}
    values = schema.to_field_names(dict[str, tuple[Renamed, ...]], document)
    assert values == {"name": [{"new_field": 1.5}]}


@pytest.mark.parametrize("registry", [TARGET_FORMATS, PREDICTOR_TYPES, ESTIMATOR_TYPES])
def test_every_target_type_is_registered(registry):
    assert registry.keys() == TARGET_TYPES.keys()
