"""The stored names of the current format: the type tags and keys of models, manifests and units.

The tables map Python names to stored names, so renaming a class or a field changes its entry here
and no file. Changing a stored name needs a new `FORMAT_VERSION` and a step in `migrations`.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple, get_args, get_origin, get_type_hints

import pydantic_core

FORMAT_VERSION = 3
FORMAT_VERSION_KEY = "format_version"


def _map_keys(unchanged: str = "", /, **renamed: str) -> dict[str, str]:
    """Return {field: stored key}. Each field in `unchanged` is stored under its own name."""
    return {name: name for name in unchanged.split()} | renamed


class StoredType(NamedTuple):
    """How a fitted dataclass is named in `arrays.npz`."""

    tag: str
    keys: Mapping[str, str]


def _map_type(tag: str, unchanged: str = "", /, **renamed: str) -> StoredType:
    return StoredType(tag, _map_keys(unchanged, **renamed))


# arrays.npz, by class name. An array's name is the dotted path of keys that leads to it.
FITTED_TYPES = {
    "FittedModel": _map_type("Fitted", "parts offset calibration link"),
    "FittedPart": _map_type("FittedPart", "pipeline factor", novelty_thresholds="extent"),
    "NoveltyThresholds": _map_type("Extent", "overall by_column"),
    "Pipeline": _map_type("Pipeline", "branches offset calibration", preprocessor="preprocessing"),
    "Branch": _map_type("Branch", "heads", embedding="placement"),
    "Head": _map_type("Head", "n_dimensions scorer weight"),
    "ScaledEmbedding": _map_type("Placement", "projection center", std="spread"),
    # Preprocessing
    "Preprocessor": _map_type(
        "Preprocessing",
        "correction means control_means",
        encoder="encoding",
        kept_columns="kept",
        stds="deviations",
    ),
    "ColumnEncoder": _map_type(
        "Encoding",
        "numeric_columns medians category_columns categories bounds",
        frequencies="shares",
    ),
    "OutlierBounds": _map_type("Bounds", "fences", clip_limits="edges", unit_error_bounds="slips"),
    "NuisanceCorrection": _map_type(
        "Correction", "covariates combat slopes columns sites ties medians movable_means"
    ),
    "TiedValues": _map_type("TiedValues", "mass_columns mass_values steps"),
    "CovariateEncoder": _map_type(
        "Covariates", "means is_head_size ranges", encoder="encoding", stds="deviations"
    ),
    "ComBat": _map_type("ComBat", "sites intercepts slopes shifts", scales="spreads"),
    # Projections
    "Identity": _map_type("Identity"),
    "NormalScores": _map_type("NormalScores", "quantiles"),
    "PCAProjection": _map_type("PCAProjection", "axes offset"),
    "LLEProjection": _map_type("LLEProjection", "reference n_neighbors reg coordinates"),
    "IsomapProjection": _map_type(
        "IsomapProjection", "reference n_neighbors geodesics mean_squares axes"
    ),
    "ReferenceRows": _map_type("Reference", "center rows weights", squared_norms="norms"),
    # Scorers
    "LinearScorer": _map_type("LinearScorer", "coefficients intercepts"),
    "LdaScorer": _map_type("LdaScorer", "coefficients intercepts"),
    "GaussianScorer": _map_type(
        "GaussianScorer",
        "intercepts",
        support_vectors="support",
        dual_coefficients="duals",
        gamma="rate",
    ),
    "Forest": _map_type("Forest", "roots feature value", threshold="cut", left_child="child"),
    # Custom estimators
    "CustomProjection": _map_type("ForeignProjection", fitted="trained"),
    "CustomScorer": _map_type("ForeignScorer", "n_classes", fitted="trained", baseline="centre"),
    "OutputLink": _map_type("OutputLink", "is_probability center"),
    "SerializedEstimator": _map_type(
        "Sealed",
        "label method n_columns requirements content rows y seed failure",
        probe_outputs="probed",
    ),
}

# The JSON files, by class name. Keys are written in this order.
RECORD_KEYS = {
    # model.json
    "ModelCard": _map_keys(
        "format_version task features target_type classes method weights family classifier "
        "settings metric nested nested_low nested_high synthetic layout missing prefix bias_line "
        "only_mean prevalence"
    ),
    "FeatureLayout": _map_keys(
        "features levels head_size scaled_by_head confounds site uncorrected harmonized label "
        "label_values subject parts"
    ),
    # manifest.json
    "Manifest": _map_keys(
        "format_version name identity data_hash study versions numerics analysis primary_method "
        "revisions synthetic has_ids input_headers searches notices tables finished"
    ),
    "SearchRecord": _map_keys(
        "task features target_type classes subjects_by_class n_rows n_features n_candidates outer "
        "inner model site parts"
    ),
    "Revision": _map_keys("folder changed"),
    # units/data.json
    "CohortDigests": _map_keys("rows columns"),
}

# A trial's file under units/. Each of a unit's matrices has one array of shapes and one of values.
UNIT_KEYS, UNIT_METADATA, UNIT_SHAPES, UNIT_VALUES = "keys", "about", "shapes{}", "values{}"


def dump_record(record: object) -> bytes:
    """Return the JSON text of an instance of a class in `RECORD_KEYS`, with its stored keys."""
    return pydantic_core.to_json(_to_stored_keys(record), indent=2, inf_nan_mode="null") + b"\n"


def _to_stored_keys(value: Any) -> Any:
    if keys := RECORD_KEYS.get(type(value).__name__):
        return {key: _to_stored_keys(getattr(value, field)) for field, key in keys.items()}
    if isinstance(value, Mapping):
        return {name: _to_stored_keys(item) for name, item in value.items()}
    return list(map(_to_stored_keys, value)) if isinstance(value, tuple) else value


def to_field_names(annotation: Any, document: Any) -> Any:
    """Return parsed JSON of the type `annotation`, with stored keys replaced by field names."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is tuple and isinstance(document, list):
        return [to_field_names(arguments[0], item) for item in document]
    if not isinstance(document, dict):
        return document
    if origin in (dict, Mapping):
        return {name: to_field_names(arguments[1], item) for name, item in document.items()}
    if keys := RECORD_KEYS.get(getattr(annotation, "__name__", "")):
        annotations = get_type_hints(annotation)
        return {
            field: to_field_names(annotations[field], document[key])
            for field, key in keys.items()
            if key in document
        }
    return document
