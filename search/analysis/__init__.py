"""Compute the tables and final models of a study directory from stored results."""

from search.analysis.base import TargetAnalysis
from search.analysis.classification import ClassificationAnalysis
from search.analysis.regression import RegressionAnalysis

TARGET_ANALYSES: dict[str, type[TargetAnalysis]] = {
    "classification": ClassificationAnalysis,
    "regression": RegressionAnalysis,
}
