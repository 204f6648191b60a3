"""Turn a study and its cohort into candidates, splits, work units and a cost estimate."""

from typing import NamedTuple


class TargetRules(NamedTuple):
    """The planning constants that depend on the target type."""

    estimator_type: str  # the scikit-learn tag that a custom learner must have
    has_controls: bool  # whether one class can align new sites (`new_sites: controls`)
    reads_label: bool  # whether a model compares its predictions with new subjects' labels


TARGET_RULES = {
    "classification": TargetRules("classifier", has_controls=True, reads_label=False),
    "regression": TargetRules("regressor", has_controls=False, reads_label=True),
}
