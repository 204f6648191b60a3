"""Shared code must accept a target whose values are records, such as a time and an event."""

import numpy as np
from numpy.testing import assert_array_equal
from sklearn.preprocessing import FunctionTransformer

from trials.custom import CustomHyperparameters
from trials.families.base import EmbeddingData
from trials.families.custom import CustomFamily
from trials.model_selection.splits import LabelPermuter
from trials.targets import RegressionTarget

RECORDS = np.array([(time, time % 2) for time in range(8)], [("time", float), ("event", bool)])


def test_permutation_exchanges_whole_records_between_subjects():
    permuter = LabelPermuter(np.arange(8).repeat(2), RECORDS.repeat(2), None)
    permuted = RECORDS.repeat(2)[permuter.draw_permutation(np.random.default_rng(0))]
    assert_array_equal(permuted[::2], permuted[1::2])
    assert_array_equal(np.sort(permuted[::2]), RECORDS)


def test_custom_transformer_receives_only_the_visible_records():
    params = CustomHyperparameters(fingerprint="", shown=())
    family = CustomFamily("custom", {params: FunctionTransformer()}, supervised=True)
    target, hidden = RegressionTarget(RECORDS), np.arange(8) < 3
    labels, rows = family.get_supervision_labels(target, hidden), np.eye(8)
    fit = family.fit(EmbeddingData(rows, labels, np.arange(8), 0), params, 8)
    assert_array_equal(fit.projection.fitted.fit_inputs.y, RECORDS[3:])
    assert_array_equal(fit.coordinates, rows)
    # `Fold` caches fits by these bytes.
    assert labels.tobytes() != family.get_supervision_labels(target).tobytes()
