"""Summarise what a search selected: weights, hyperparameters, features and the final model."""

import re
from collections.abc import Iterator
from typing import NamedTuple

import pandas as pd

from search.config.messages import format_list
from search.config.space import ESTIMATOR_OPTION
from search.report.tables import Cell, NamedCells, ReportTable, Row, build_table
from search.report.view import SearchView, to_rows
from search.storage.models import rank_notable_shares
from search.wording.formatting import (
    MISSING_MARK,
    capitalize_first,
    format_hyperparameter,
    format_interval,
    format_number,
    format_percent,
    get_hyperparameter_title,
    get_method_title,
    get_step_title,
    uses_study_learners,
)
from trials.learners import LEARNERS
from trials.model_selection.selection import SEARCH

# Values beyond which no grid can extend, by name for custom estimators and by title for others.
_BOUNDS = {"dimensions": {1}, "neighbors": {1}, "shrinkage": {0, 1}, "l1_ratio": {0, 1}}
_BOUNDS |= {get_hyperparameter_title(name): values for name, values in _BOUNDS.items()}
_MIN_WIN_FRACTION = 0.2  # the grid of a step that wins fewer folds does not limit the result
_MAX_LISTED_VALUES = 8
_BOOKKEEPING_COLUMNS = (
    r"task|features|candidate|embedding|classifier|inner_{metric}(_sd)?|(family_)?wins"
    r"|ensemble_weight|searched|\w+_folds"
)


class _StepWins(NamedTuple):
    """An embedding family or a learner, with the folds won by each hyperparameter's values."""

    name: str
    candidates: pd.DataFrame
    wins: dict[str, pd.Series]


def build_weights_table(view: SearchView) -> ReportTable | None:
    """Return the ensemble weight of each family or feature set, or None if there is only one."""
    records: list[NamedCells] = []
    for row in view.get_rows("weights"):
        if view.record.parts:
            record: NamedCells = {"Feature set": row["part"]}
        else:
            record = {"Family": capitalize_first(get_step_title(row["part"]))}
        record["In the outer folds", "Mean"] = format_percent(row["weight"], 0)
        record["In the outer folds", "Deviation"] = format_percent(row["weight_sd"], 0)
        record["In the final model"] = format_percent(row["final_weight"], 0)
        records.append(record)
    return build_table(records) if len(records) > 1 else None


def build_wins_table(view: SearchView) -> ReportTable | None:
    """Return the folds won by each step and hyperparameter value, or None for one candidate."""
    if view.record.n_candidates == 1:
        return None
    n_folds, rows = view.tables["candidates"]["wins"].sum(), []
    for step in _count_wins(view):
        can_win = step.candidates["searched"].any()
        folds_won = f"{step.candidates['wins'].sum()} of {n_folds}" if can_win else "cannot win"
        first, *others = [
            (title, _format_wins(wins))
            for title, wins in step.wins.items()
            if len(wins) > 1 and wins.any()
        ] or [(MISSING_MARK, MISSING_MARK)]
        rows.append(Row([capitalize_first(get_step_title(step.name)), folds_won, *first], "ruled"))
        rows += [Row(["", "", *cells]) for cells in others]
    return ReportTable(["Step", "Folds won", "Setting", "Value (folds)"], rows, n_label_columns=4)


def describe_grid_edges(view: SearchView) -> Iterator[str]:
    """Yield each end of a grid that wins most of its step's folds, and could be extended."""
    min_wins = _MIN_WIN_FRACTION * view.tables["candidates"]["wins"].sum()
    for step in _count_wins(view):
        is_configurable = uses_study_learners(step.candidates["embedding"].iloc[0])
        if step.candidates["wins"].sum() < min_wins or not is_configurable:
            continue
        for title, wins in step.wins.items():
            # In a grid of two values, every value is an edge.
            if len(wins) < 3 or not pd.api.types.is_numeric_dtype(wins.index):
                continue
            for edge, value in (("smallest", wins.index[0]), ("largest", wins.index[-1])):
                if 2 * wins[value] > wins.sum() and value not in _BOUNDS.get(title, ()):
                    hyperparameter = f"{title} = {format_hyperparameter(value)}"
                    yield f"{get_step_title(step.name)} ({hyperparameter}, its {edge})"


def build_importance_table(view: SearchView, top: pd.DataFrame) -> ReportTable | None:
    """Return the rows `top` of importance.csv, in bold where the interval lies above 0."""
    spec = view.target.get_importance_format(top["importance"].max())
    records: list[NamedCells] = [
        {
            "Feature": row["feature"],
            view.target.importance_title: format_number(row["importance"], spec),
            "95% interval": format_interval(row, "importance", spec),
            "Effect": format_number(row["effect"], "+.2f"),
            "Direction": Cell(view.describe_effect(row["effect"]), "name"),
        }
        for row in to_rows(top)
    ]
    return build_table(records, styles=["strong" if x > 0 else "" for x in top["importance_low"]])


def describe_final_model(view: SearchView) -> str:
    """Return the final model's components: a blend's weights, or one model's hyperparameters."""
    if view.is_blended(view.saved_method):
        weights = {row["part"]: row["final_weight"] for row in view.get_rows("weights")}
        shares = (
            f"{f'“{name}”' if view.record.parts else get_step_title(name)} ({share:.0%})"
            for name, share in rank_notable_shares(weights)
        )
        parts = format_list(shares, 100) or "models that all give everyone the same score"
        return f"a blend of {parts}"
    candidates = view.tables["candidates"]
    final = view.tables["winners"].query(f"method == '{SEARCH}' and evaluation == 'final'")
    best = candidates[candidates["candidate"].isin(final["candidate"])]
    family, learner = best.iloc[0][["embedding", "classifier"]]
    step_columns = ("embedding", "classifier") if uses_study_learners(family) else ("embedding",)
    hyperparameters = ", ".join(
        f"{title} = {format_hyperparameter(values.iloc[0])}"
        for step_column in step_columns
        for title, values in _select_hyperparameters(view, best, step_column).items()
    )
    return f"{get_method_title(family, learner)} ({hyperparameters or 'which has no settings'})"


def _format_wins(wins: pd.Series) -> str:
    listed = wins if len(wins) <= _MAX_LISTED_VALUES else wins[wins > 0]
    return ", ".join(f"{format_hyperparameter(value)} ({n})" for value, n in listed.items())


def _count_wins(view: SearchView) -> Iterator[_StepWins]:
    all_candidates = view.tables["candidates"]
    # A family's fixed learner is counted under that family.
    crossed = all_candidates[all_candidates["embedding"].map(uses_study_learners)]
    for step_column, wins_column, table in (
        ("embedding", "family_wins", all_candidates),
        ("classifier", "wins", crossed),
    ):
        for name, candidates in table.groupby(step_column, sort=False):
            wins = {
                title: candidates[wins_column].groupby(values).sum()
                for title, values in _select_hyperparameters(view, candidates, step_column).items()
            }
            yield _StepWins(name, candidates, wins)


def _select_hyperparameters(
    view: SearchView, candidates: pd.DataFrame, step_column: str
) -> pd.DataFrame:
    """Return one step's hyperparameters, with their titles as columns.

    `candidates` share their value of `step_column`, which is "embedding" or "classifier". A family
    with fixed learners includes their hyperparameters.
    """
    bookkeeping = re.compile(_BOOKKEEPING_COLUMNS.format(metric=view.metric))
    tables = []
    for learner, rows in candidates.groupby("classifier", sort=False):
        columns = [c for c in rows.columns[rows.notna().any()] if not bookkeeping.fullmatch(c)]
        is_crossed = uses_study_learners(rows["embedding"].iloc[0])
        learner_columns = _get_learner_columns(view, learner, columns) if is_crossed else set()
        if step_column == "classifier":
            tables.append(rows[[column for column in columns if column in learner_columns]])
        else:
            # candidates.csv adds the prefix only where the learner has an option of the same name.
            table = rows[[column for column in columns if column not in learner_columns]]
            tables.append(table.rename(columns=lambda column: column.removeprefix("embedding_")))
    table = pd.concat(tables)
    grid = _get_grid(view, f"{step_column}s", candidates[step_column].iloc[0])
    return table if ESTIMATOR_OPTION in grid else table.rename(columns=get_hyperparameter_title)


def _get_learner_columns(view: SearchView, learner: str, columns: list[str]) -> set[str]:
    if ESTIMATOR_OPTION in (grid := _get_grid(view, "classifiers", learner)):
        return {f"{option}_" if f"{option}_" in columns else option for option in grid}
    learners = LEARNERS[view.record.target_type]
    return set(learners[learner].hyperparameters_type.model_fields)


def _get_grid(view: SearchView, section: str, name: str) -> dict[str, object]:
    study = view.results.study
    feature_set = study.data.features.get(view.record.features)
    overrides = getattr(feature_set and feature_set.space, section, None)
    return (overrides or getattr(study.space, section) or {}).get(name, {})
