"""Write the paragraphs of a methods section from a finished study."""

import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from search.config.messages import format_count, format_list
from search.config.space import ESTIMATOR_OPTION, GridOptions
from search.wording.formatting import (
    format_hyperparameter,
    get_full_title,
    get_hyperparameter_title,
    get_method_title,
    uses_study_learners,
)
from search.wording.procedures import get_procedure, join_sentences
from search.wording.targets import TARGET_WORDINGS, TargetWording

if TYPE_CHECKING:
    from search.report.view import SearchView
    from search.storage.results import Results

_MAX_LISTED_VALUES = 8


def describe_methods(views: Sequence[SearchView], revisions: Sequence[str]) -> dict[str, str]:
    """Return each paragraph that applies, by heading. `revisions` describe earlier results."""
    results, wording = views[0].results, TARGET_WORDINGS[views[0].record.target_type]
    sentences_by_heading = {
        "Data": _describe_data(results, views, wording),
        "Preprocessing": [get_procedure(results, "preprocessing")],
        "Models": [*_describe_space(results, views), *_describe_fitting(results, views, wording)],
        "Evaluation": _describe_evaluation(results, views, wording),
        "Statistics": [*_describe_statistics(results), *revisions],
        "Published protocol": _describe_paper_protocol(results, wording),
        "Software": _describe_software(results),
    }
    return {
        heading: paragraph
        for heading, sentences in sentences_by_heading.items()
        if (paragraph := join_sentences(sentences))
    }


def describe_gain_tests(view: SearchView) -> str:
    """Return a table note on how gains are judged, and on the p-values shown beside them."""
    sentences = [get_procedure(view.results, "gain")]
    if "repeats" in view.tables:
        sentences.append(
            "The p of the repeats is Nadeau and Bengio's, one-sided, with Holm's correction."
        )
    sentences.append(TARGET_WORDINGS[view.record.target_type].describe_plain_tests(view))
    return join_sentences(sentences)


def _describe_data(
    results: Results, views: Sequence[SearchView], wording: TargetWording
) -> Iterator[str]:
    if results.manifest.synthetic:
        yield "The data were synthetic."
    yield from _describe_exclusions(results)
    yield from wording.describe_tasks([view for view in views if view.is_primary])
    if follow_up := results.study.data.follow_up:
        yield f"Conversion was counted within {follow_up.horizon:g} months of baseline."
    records = {view.record.features: view.record for view in views}
    feature_sets = (
        f"“{name}” ({format_count(record.n_features, 'column')})"
        for name, record in records.items()
    )
    yield f"The features were {format_list(feature_sets, 100)}."
    for name, record in records.items():
        if record.parts:
            yield f"“{name}” combined {format_list(f'“{part}”' for part in record.parts)}."


def _describe_exclusions(results: Results) -> Iterator[str]:
    groups = results.flow.groupby("stage") if len(results.flow) else ()
    stages = {stage: rows.to_dict("records") for stage, rows in groups}
    if "read" in stages:
        yield f"The tables held {format_count(stages['read'][0]['rows'], 'row')}."
    counts = {row["reason"]: row["rows"] for row in stages.get("excluded", ())}
    if not stages and len(results.excluded_rows):  # format 1 has no flow.csv
        counts = dict(results.excluded_rows.drop_duplicates("id")["reason"].value_counts())
    if counts:
        reasons = "; ".join(f"{n_rows:,}: {reason}" for reason, n_rows in counts.items())
        yield f"Excluded were {format_count(sum(counts.values()), 'row')} ({reasons})."
    if unused := stages.get("unused"):
        classes = (f"{format_count(row['rows'], 'row')} of class {row['class']}" for row in unused)
        yield f"No task used {format_list(classes)}."


def _describe_space(results: Results, views: Sequence[SearchView]) -> Iterator[str]:
    study, target_type = results.study, views[0].record.target_type
    grids = study.space.embeddings or {}
    if crossed := {name: grid for name, grid in grids.items() if uses_study_learners(name)}:
        learners = _format_grids(study.space.classifiers, target_type)
        yield f"The search crossed {_format_grids(crossed, target_type)} with {learners}."
    if fixed := format_list(get_full_title(name) for name in grids if name not in crossed):
        yield f"{'It also' if crossed else 'The search'} tried {fixed}, with fixed grids."
    sets_by_space: dict[str, list[str]] = {}
    for name, feature_set in study.data.features.items():
        if space := feature_set.space:
            steps = (_format_grids(s, target_type) for s in (space.embeddings, space.classifiers))
            if description := " with ".join(filter(None, steps)):
                sets_by_space.setdefault(description, []).append(f"“{name}”")
    for description, names in sets_by_space.items():
        yield f"{format_list(names, 100)} used {description} instead."
    uncombined = (view for view in views if not view.record.parts)
    if not all(view.tables["candidates"]["searched"].all() for view in uncombined):
        yield "Where the search lacked it, the baseline without an embedding was run beside it."


def _describe_fitting(
    results: Results, views: Sequence[SearchView], wording: TargetWording
) -> Iterator[str]:
    yield get_procedure(results, "fitting")
    families = {name for view in views for name in view.families}
    learners = dict.fromkeys(name for view in views for name in view.learners)
    if "trees" in families or "extra_trees" in learners:
        yield "The inner scores of extra trees were out of bag."
    if "pgdm_isomap" in families:
        yield wording.metric_learning
    study = results.study
    spaces = filter(None, [study.space, *(item.space for item in study.data.features.values())])
    grids = {name: grid for space in spaces for name, grid in (space.classifiers or {}).items()}
    if custom := format_list(name for name in learners if ESTIMATOR_OPTION in grids.get(name, ())):
        if results.manifest.format_version < 3:
            yield (
                f"The output of {custom} was centred on its mean over the training rows, with each "
                f"column shuffled{wording.custom_offset_clause}."
            )
        elif wording.weights_classes:
            yield (
                f"Where a fold held out no subject of a class, {custom} was fitted without one "
                "random subject of that class (rebalanced cross-validation)."
            )
    if any(view.embeddings for view in views):
        yield "Held-out subjects entered an embedding only through its out-of-sample map."


def _describe_evaluation(
    results: Results, views: Sequence[SearchView], wording: TargetWording
) -> Iterator[str]:
    evaluation = results.study.evaluation
    outer = " or ".join(dict.fromkeys(view.outer_scheme for view in views))
    inner = " or ".join(dict.fromkeys(view.inner_scheme for view in views))
    yield (
        f"Performance was estimated by nested cross-validation ({outer} outside, {inner} inside), "
        "with all rows of a subject on one side of every split."
    )
    yield get_procedure(results, "choice")
    if evaluation.refit == "all":
        yield "Every step was refitted in every inner fold."
    else:
        yield "Steps that use no labels were fitted once for each outer fold."
    yield from wording.describe_scoring(views)
    if evaluation.repeats:
        size = evaluation.test_size
        tested = f"{size:.0%} of the subjects" if size < 1 else f"{size:g} subjects"
        yield (
            f"The whole search was repeated in {format_count(evaluation.repeats, 'random split')} "
            f"that tested {tested}{wording.test_size_clause}."
        )
    if evaluation.learning_curve:
        shares = format_list(f"{share:.0%}" for share in sorted(evaluation.learning_curve.shares))
        yield f"A learning curve kept {shares} of the training subjects."
    saved = get_method_title(None, None, views[0].is_blended(views[0].saved_method))
    yield f"The final model was the {saved} of the same search on all subjects."
    yield wording.prediction_interval


def _describe_statistics(results: Results) -> Iterator[str]:
    yield get_procedure(results, "interval")
    yield get_procedure(results, "chance")
    if not results.comparisons.empty:
        yield get_procedure(results, "gain")
    yield get_procedure(results, "calibration")
    if not results.importance.empty:
        yield get_procedure(results, "importance")


def _describe_paper_protocol(results: Results, wording: TargetWording) -> Iterator[str]:
    paper = results.study.evaluation.paper
    if paper is None:
        return
    selection = "embedded all subjects at once and reported the scores that chose its settings"
    shortcuts = {
        selection if paper.scores == "selection" else "reported train/test repeats": True,
        "let one subject's rows fall on both sides of a split": paper.split_by == "row",
        "dropped incomplete rows": paper.complete_rows,
        "left the classes unweighted": wording.weights_classes and not paper.balanced,
        f"fixed d at {paper.dimensions}": paper.dimensions is not None,
        "used Otsu's threshold": paper.threshold == "otsu",
    }
    taken = format_list(shortcut for shortcut, is_taken in shortcuts.items() if is_taken)
    yield f"To measure its optimism, a published protocol was also run. It {taken}."


def _describe_software(results: Results) -> Iterator[str]:
    versions = (f"{name} {version}" for name, version in results.manifest.versions.items())
    yield (
        f"The analysis used {format_list(versions, 100)}, with seed {results.study.seed}. The "
        f"data's hash begins {results.manifest.data_hash[:12]}, and study.yaml holds every setting."
    )


def _format_grids(grids: GridOptions | None, target_type: str) -> str:
    steps = []
    for name, grid in (grids or {}).items():
        options = "; ".join(_format_options(grid))
        title = "the features as they are" if name == "none" else get_full_title(name, target_type)
        steps.append(f"{title} ({options})" if options else title)
    return format_list(steps, 100)


def _format_options(grid: dict[str, Any]) -> Iterator[str]:
    """Yield each option with its values. A custom estimator's parameters keep their names."""
    yield from map(_format_value, grid.get(ESTIMATOR_OPTION, ()))
    for option, values in grid.items():
        if option != ESTIMATOR_OPTION:
            title = option if ESTIMATOR_OPTION in grid else get_hyperparameter_title(option)
            yield f"{title} = {_format_values(values)}"


def _format_values(values: Sequence[Any]) -> str:
    if len(values) > _MAX_LISTED_VALUES and all(isinstance(v, int | float) for v in values):
        low, high = format_hyperparameter(min(values)), format_hyperparameter(max(values))
        return f"{low} to {high} in {len(values):,} values"
    return ", ".join(map(_format_value, values))


def _format_value(value: Any) -> str:
    if isinstance(value, dict) and "kind" in value:  # constraints: "random with 500 pairs"
        options = (f"{format_hyperparameter(value[key])} {key}" for key in value if key != "kind")
        return " with ".join(filter(None, [value["kind"], format_list(options)]))
    # The stored study wraps the repr of a Python object in a marker and a fingerprint.
    return re.sub(r"^<from Python: (.*) #\w+>$", r"\1", format_hyperparameter(value))
