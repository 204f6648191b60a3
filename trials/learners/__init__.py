"""The learners that a study can search, registered by target type."""

from trials.learners.base import Learner
from trials.learners.elastic_net.classification import LogisticElasticNet
from trials.learners.elastic_net.regression import LinearElasticNet
from trials.learners.extra_trees import ClassificationTrees, RegressionTrees
from trials.learners.lda import Lda
from trials.learners.ridge import KernelRidge, Ridge
from trials.learners.svm.classification import GaussianSvm, LinearSvm


def _index_by_name(*learners: Learner) -> dict[str, Learner]:
    return {learner.name: learner for learner in learners}


# Simplest first: a tie between learners goes to the earlier one.
CLASSIFIERS = _index_by_name(
    Lda(), LogisticElasticNet(), LinearSvm(), GaussianSvm(), ClassificationTrees()
)
REGRESSORS = _index_by_name(Ridge(), LinearElasticNet(), KernelRidge(), RegressionTrees())
LEARNERS = {"classification": CLASSIFIERS, "regression": REGRESSORS}
