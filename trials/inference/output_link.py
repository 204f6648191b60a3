"""Turn a custom classifier's own outputs into class probabilities."""

from dataclasses import dataclass

import numpy as np

from trials.dataset import FloatArray
from trials.inference.metrics import compute_probabilities

_MIN_PROBABILITY = 1e-12


@dataclass(frozen=True)
class OutputLink:
    """Describes scores that, unlike a built-in learner's, are not 0 at the balanced threshold."""

    is_probability: bool  # from `predict_proba`; the one score of two classes is p₁ − p₀
    center: FloatArray  # (n_scores,) the class-balanced mean of the inner scores

    def compute_probabilities(
        self, scores: FloatArray, slope: float, cohort: FloatArray, prevalence: FloatArray
    ) -> FloatArray:
        """Return probabilities (n_rows, n_classes) at `prevalence`.

        At the training `cohort`'s prevalence, they are the estimator's own if it has any. Other
        outputs are centred and calibrated with `slope`, as a built-in learner's are.
        """
        if not self.is_probability:
            return compute_probabilities(scores - self.center, slope, prevalence)
        predicted = (1 + scores * [-1, 1]) / 2 if scores.shape[1] == 1 else scores
        return compute_probabilities(
            np.log(predicted.clip(_MIN_PROBABILITY) / cohort), 1.0, prevalence
        )
