"""The digests that name stored results and the default output directory."""

from dataclasses import make_dataclass

import numpy as np

from search.planning.digests import compute_digest
from trials.problem import EvaluationProtocol


def test_digest_ignores_class_and_field_names():
    original = make_dataclass("Original", ["values", "seed"])
    renamed = make_dataclass("Renamed", ["y", "random_state"])
    digest = compute_digest(original(np.arange(3), 0))
    assert compute_digest(renamed(np.arange(3), 0)) == digest
    assert compute_digest(original(np.arange(3), 1)) != digest


def test_protocol_digest_depends_only_on_its_values():
    protocol = EvaluationProtocol(n_inner_folds=5, otsu=True, seed=7)
    assert compute_digest(protocol) == compute_digest([5, False, True, True, 7])
