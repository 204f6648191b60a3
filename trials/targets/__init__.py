"""Prediction targets. Each type defines its metric, strata and loss."""

from trials.targets.base import LinearisedMetric, Target
from trials.targets.classification import ClassificationTarget
from trials.targets.regression import RegressionTarget

TARGET_TYPES: dict[str, type[Target]] = {
    target_class.target_type: target_class
    for target_class in (ClassificationTarget, RegressionTarget)
}

__all__ = ["TARGET_TYPES", "ClassificationTarget", "LinearisedMetric", "RegressionTarget", "Target"]
