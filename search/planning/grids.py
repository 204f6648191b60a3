"""Resolve a search space into grids of values, and expand the grids into candidate blocks."""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby, product
from math import prod
from typing import Any

import numpy as np
from pydantic import Field, ValidationError

from search.config.messages import StudyError
from search.config.options import suggest_name
from search.config.space import ESTIMATOR_OPTION, GridOptions, SpaceConfig, is_range, sample_range
from search.config.study import format_validation_error
from search.planning.custom_estimators import (
    build_custom_family,
    build_custom_learner,
    serialize_grid,
)
from trials.custom import CustomHyperparameters, CustomStep
from trials.families import FAMILIES
from trials.families.base import EmbeddingFamily
from trials.hyperparameters import Hyperparameters, ParameterGrid
from trials.learners import CLASSIFIERS, LEARNERS
from trials.learners.base import Learner
from trials.model_selection.selection import ENSEMBLE, SEARCH
from trials.problem import Candidate, CandidateBlock, EmbeddingConfig, LearnerGrid, ScreeningRule

MAX_CANDIDATES = 100_000
MAX_CUSTOM_SETTINGS = 2_000
DIMENSIONS = "dimensions"
NO_EMBEDDING = "none"
# A custom name becomes part of method names, as in `lle+boosting` and `umap_ensemble`.
_CUSTOM_NAME = re.compile(rf"[^\W\d_][\w-]{{0,39}}(?<!_{ENSEMBLE})")


class Dimensions(Hyperparameters):
    dimensions: int = Field(2, ge=1, description="The number of axes, d.")


def complete_space(space: SpaceConfig, target_type: str) -> SpaceConfig:
    """Return `space` with the default embeddings, learners and screening where it has none.

    If `space` names its learners, the default embeddings exclude families with a fixed learner.
    """
    families = [
        name
        for name, family in FAMILIES.items()
        if not (space.classifiers and family.fixed_learners)
    ]
    learners = [
        name for name, learner in LEARNERS[target_type].items() if learner.searched_by_default
    ]
    is_default = not (space.embeddings or space.classifiers)
    return SpaceConfig(
        embeddings=space.embeddings or {name: {} for name in families},
        classifiers=space.classifiers or {name: {} for name in learners},
        screen=is_default if space.screen is None else space.screen,
    )


def resolve_space(
    space: SpaceConfig, n_rows: int, seed: int, option_path: str, target_type: str
) -> SpaceConfig:
    """Return the entries of `space` with default grids, sampled ranges and validated values."""
    embeddings: GridOptions = {}
    path = f"{option_path}.embeddings"
    for name, family, overrides in _list_builtin_entries(space.embeddings, FAMILIES, path):
        schemas = [family.hyperparameters_type]
        if family.has_dimensions:
            schemas.append(Dimensions)
        grid = family.get_default_grid(n_rows) | overrides
        embeddings[name] = _resolve_grid(grid, schemas, seed, f"{path}.{name}")
    embeddings |= _resolve_custom_entries(space.embeddings, seed, path)
    learners: GridOptions = {}
    path, registry = f"{option_path}.classifiers", LEARNERS[target_type]
    for name, learner, overrides in _list_builtin_entries(space.classifiers, registry, path):
        grid = learner.default_grid | overrides
        learners[name] = _resolve_grid(grid, [learner.hyperparameters_type], seed, f"{path}.{name}")
    learners |= _resolve_custom_entries(space.classifiers, seed, path)
    return SpaceConfig(
        embeddings=embeddings or None, classifiers=learners or None, screen=space.screen
    )


def check_candidate_count(embeddings: GridOptions, learners: GridOptions) -> None:
    """Raise StudyError if the grids have more than `MAX_CANDIDATES` combinations."""
    n_candidates = prod(
        sum(prod(map(len, grid.values())) for grid in grids.values())
        for grids in (embeddings, learners)
    )
    if n_candidates > MAX_CANDIDATES:
        raise StudyError(
            f"The space has {n_candidates:,} candidates, and the limit is {MAX_CANDIDATES:,}. "
            "Give fewer values or samples."
        )


def list_blocks(
    embeddings: Sequence[EmbeddingConfig],
    learners: GridOptions,
    target_type: str,
    screen: bool = False,
) -> tuple[CandidateBlock, ...]:
    """Return a block for each embedding with each learner, or with its family's fixed learner."""
    registry = LEARNERS[target_type]

    def build_grid(name: str, grid: ParameterGrid) -> LearnerGrid:
        is_custom = ESTIMATOR_OPTION in grid
        learner = build_custom_learner(name, grid, target_type) if is_custom else registry[name]
        return LearnerGrid(learner, tuple(_expand_grid(learner, grid)))

    shared_grids = [build_grid(name, grid) for name, grid in learners.items()]
    blocks = []
    for family, group in groupby(embeddings, lambda embedding: embedding.family):
        configs, grids = tuple(group), shared_grids
        if family.fixed_learners:
            name = family.fixed_learners[target_type]
            grids = [build_grid(name, registry[name].default_grid)]
        is_screened = screen and not isinstance(family, CustomStep)
        rule = ScreeningRule(configs, grids[0]) if is_screened else None
        blocks += [CandidateBlock(config, grid, rule) for config in configs for grid in grids]
    return tuple(blocks)


def list_embeddings(
    embeddings: GridOptions, n_rows: int, n_features: int
) -> tuple[list[EmbeddingConfig], list[str]]:
    """Return the embeddings that the training size allows, and descriptions of the others."""
    feasible, dropped = [], []
    for name, grid in embeddings.items():
        is_custom = ESTIMATOR_OPTION in grid
        family: EmbeddingFamily = build_custom_family(name, grid) if is_custom else FAMILIES[name]
        options = {option: values for option, values in grid.items() if option != DIMENSIONS}
        for setting in _expand_grid(family, options):
            limit = family.get_max_dimensions(setting, n_rows, n_features)
            requested = sorted(grid.get(DIMENSIONS, [limit])) if family.has_dimensions else [limit]
            kept = tuple(dimensions for dimensions in requested if 0 < dimensions <= limit)
            if kept:
                feasible.append(EmbeddingConfig(family, setting, kept))
            if limit == 0:
                values = (
                    f"{option} {value}"
                    for option, value in flatten_hyperparameters(setting).items()
                )
                dropped.append(f"{name} with {', '.join(values)}")
            elif len(kept) < len(requested):
                dropped.append(f"{name} with over {limit} dimensions")
    return feasible, list(dict.fromkeys(dropped))


def flatten_hyperparameters(setting: Hyperparameters) -> dict[str, Any]:
    """Return each option as one table cell, such as `constraints: "random 500"`."""
    if isinstance(setting, CustomHyperparameters):
        return dict(setting.shown)
    return {
        option: " ".join(map(str, value.values())) if isinstance(value, dict) else value
        for option, value in setting.model_dump(mode="json", exclude_none=True).items()
    }


def describe_candidate(candidate: Candidate) -> dict[str, int | float | str]:
    """Return the hyperparameters by name, with `embedding_` before a name that learners use."""
    learner_options = flatten_hyperparameters(candidate.hyperparameters)
    reserved = set(learner_options).union(
        *(learner.hyperparameters_type.model_fields for learner in CLASSIFIERS.values())
    )
    options = {
        f"embedding_{name}" if name in reserved else name: value
        for name, value in flatten_hyperparameters(candidate.embedding.hyperparameters).items()
    }
    if candidate.embedding.family.has_dimensions:
        options[DIMENSIONS] = candidate.dimensions
    return options | learner_options


def _list_builtin_entries[T](
    entries: GridOptions | None, registry: Mapping[str, T], option_path: str
) -> Iterator[tuple[str, T, dict[str, Any]]]:
    """Yield (name, step, grid) in registry order, so that the study file's order has no effect."""
    grids = {name: grid for name, grid in (entries or {}).items() if ESTIMATOR_OPTION not in grid}
    for name in grids:
        if name not in registry:
            suggestion = suggest_name(name, registry)
            raise StudyError(f"{option_path}: unknown name {name!r}. {suggestion}")
    return ((name, step, grids[name]) for name, step in registry.items() if name in grids)


def _resolve_custom_entries(entries: GridOptions | None, seed: int, parent: str) -> GridOptions:
    """Resolve the entries that have an `estimator`, sorted by name."""
    resolved, reserved = {}, {*FAMILIES, ENSEMBLE, SEARCH}.union(*LEARNERS.values())
    for name, entry in sorted((entries or {}).items()):
        if ESTIMATOR_OPTION not in entry:
            continue
        path = f"{parent}.{name}"
        if name in reserved:
            raise StudyError(f"{path}: the name {name!r} is reserved. Use my_{name}, for example.")
        if not _CUSTOM_NAME.fullmatch(name):
            raise StudyError(
                f"{path}: a name has up to 40 letters, digits, - and _, starts with a letter, "
                f"and does not end in _{ENSEMBLE}."
            )
        grid = {option: _list_values(entry[option], seed, f"{path}.{option}") for option in entry}
        if (n_settings := prod(map(len, grid.values()))) > MAX_CUSTOM_SETTINGS:
            raise StudyError(
                f"{path} has {n_settings:,} settings, and the limit is {MAX_CUSTOM_SETTINGS:,}."
            )
        resolved[name] = serialize_grid(grid, path)
    return resolved


def _resolve_grid(
    grid: dict[str, Any], schemas: Sequence[type[Hyperparameters]], seed: int, option_path: str
) -> ParameterGrid:
    schema_by_option = {option: schema for schema in schemas for option in schema.model_fields}
    resolved = {}
    for option, specification in grid.items():
        if option not in schema_by_option:
            advice = (
                suggest_name(option, schema_by_option)
                if schema_by_option
                else "It takes no options."
            )
            raise StudyError(f"{option_path}: unknown option {option!r}. {advice}")
        values = _list_values(specification, seed, f"{option_path}.{option}")
        try:
            unique = dict.fromkeys(schema_by_option[option](**{option: value}) for value in values)
        except ValidationError as error:
            raise StudyError(format_validation_error(error, option_path)) from None
        resolved[option] = [
            setting.model_dump(mode="json", exclude_none=True)[option] for setting in unique
        ]
    return resolved


def _list_values(specification: Any, seed: int, option_path: str) -> list[Any]:
    """List a scalar, a sequence, or a range sampled with `seed` and `option_path` as the seed."""
    try:
        rng = np.random.default_rng([seed, *option_path.encode()])
        if is_range(specification):
            return sample_range(specification, rng)
    except ValueError as error:
        raise StudyError(f"{option_path}: {error}.") from None
    if not isinstance(specification, list | tuple | range | np.ndarray):
        return [specification]
    if not 0 < (n_values := len(specification)) <= MAX_CANDIDATES:
        raise StudyError(f"{option_path}: give 1 to {MAX_CANDIDATES:,} values, not {n_values:,}.")
    return specification.tolist() if isinstance(specification, np.ndarray) else list(specification)


def _expand_grid(step: EmbeddingFamily | Learner, grid: ParameterGrid) -> list[Hyperparameters]:
    if isinstance(step, CustomStep):
        return list(step.estimators)
    return [
        step.hyperparameters_type(**dict(zip(grid, values, strict=True)))
        for values in product(*grid.values())
    ]
