"""Refit a selection as the parts of a saved model, one for each feature set that it reads."""

from dataclasses import replace
from typing import NamedTuple

from search.analysis.search_results import CombinedSearchResults, SearchResults
from search.planning.layout import FeatureLayout
from search.storage.models import FittedPart
from trials.model_selection.joint import JointFold
from trials.model_selection.refit import ModelRefitter
from trials.pipeline import Branch, NoveltyThresholds
from trials.problem import Candidate


class ModelParts(NamedTuple):
    parts: tuple[FittedPart, ...]
    layouts: dict[str, FeatureLayout]  # of `parts` in a combined set; otherwise empty
    top_candidate: Candidate  # the first member of the component with the largest share
    is_empty: bool  # whether every training row has the same score


def fit_model_parts(
    results: SearchResults, method: str, split: int, calibration: float
) -> ModelParts:
    """Return the parts of the model that `method` selects in `split`, largest share first.

    A joint model is linear, so each part stores the terms of its own columns as one more branch.
    """

    def create_refitter(source: SearchResults, factor: float) -> tuple[ModelRefitter, Candidate]:
        (selection,) = source.select_candidates([method], split)
        if source is not results:  # a component of a blend
            selection = selection.centered or selection
        if len(selection.members) == 0:
            raise source.build_no_candidate_error()
        spec = source.build_model_spec(selection, split, calibration)
        spec = spec._replace(
            weights=tuple(factor * weight for weight in spec.weights),
            intercepts=tuple(factor * intercept for intercept in spec.intercepts),
        )
        return ModelRefitter(source.problem, spec), source.problem.candidates[spec.members[0]]

    if not isinstance(results, CombinedSearchResults):
        refitter, candidate = create_refitter(results, 1.0)
        return ModelParts((_build_part(refitter),), {}, candidate, refitter.is_empty)

    (selection,) = results.select_candidates([method], split)
    ranked = sorted(selection.components.items(), key=lambda item: -item[1].share)
    used = [item for item in ranked if item[1].factor] or ranked[:1]
    refitters, candidates = {}, []
    for name, component in used:
        refitters[name], candidate = create_refitter(results.components[name], component.factor)
        candidates.append(candidate)
    is_empty = all(refitter.is_empty for refitter in refitters.values())
    joint_branches: dict[str, tuple[Branch]] = {}
    if joint := refitters.pop(results.search.joint_name, None):
        assert isinstance(joint.fold, JointFold)
        branches = joint.fold.split_branch(*joint.branches)
        for (name, part), branch in zip(results.parts.items(), branches, strict=True):
            joint_branches[name] = (branch,)
            if name not in refitters:  # it has no weight of its own, and needs only preprocessing
                spec = part.build_model_spec(selection, split, calibration)
                spec = spec._replace(members=(), weights=(), intercepts=())
                refitters[name] = ModelRefitter(part.problem, spec)
    return ModelParts(
        tuple(_build_part(item, *joint_branches.get(name, ())) for name, item in refitters.items()),
        {name: results.parts[name].search.layout for name in refitters},
        candidates[0],
        is_empty,
    )


def _build_part(refitter: ModelRefitter, *joint_branches: Branch) -> FittedPart:
    pipeline = refitter.build_pipeline()
    pipeline = replace(pipeline, branches=(*pipeline.branches, *joint_branches))
    return FittedPart(pipeline, NoveltyThresholds.from_rows(refitter.fold.train_rows), 1.0)
