import numpy as np

from trials.learners.scorers import GaussianScorer
from trials.pipeline import Head, merge_gaussian_heads


def test_merged_gaussian_heads_give_the_same_score():
    rng = np.random.default_rng(0)
    train, new = rng.normal(size=(2, 12, 3))
    heads = [
        Head(
            3,
            GaussianScorer(rows, rng.normal(size=(len(rows), 2)), rng.normal(size=2), gamma),
            weight,
        )
        for rows, gamma, weight in [
            (train[:8], 0.5, 0.2),
            (train[4:], 0.5, 0.7),
            (train[:0], 2.0, 0.1),
        ]
    ]
    merged = merge_gaussian_heads(heads)
    assert [len(head.scorer.support_vectors) for head in merged] == [12, 0]
    actual, expected = (
        sum(head.weight * head.scorer.score(new) for head in group) for group in (merged, heads)
    )
    np.testing.assert_allclose(actual, expected)
