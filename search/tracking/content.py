"""Build the MLflow runs of a study from its result tables.

User-defined names appear in values and, as slugs, in keys. They never appear in queries.
"""

import hashlib
import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from search.planning.grids import NO_EMBEDDING
from search.storage.directory import Manifest, SearchRecord, describe_revision
from search.storage.files import format_csv, slugify
from search.storage.results import Results, find_frequently_evaluated
from search.tracking import views
from search.tracking.artifacts import StudyArtifacts
from search.tracking.records import (
    DESCRIPTION_TAG,
    ESTIMATE_SUFFIXES,
    Artifact,
    Row,
    RunRecord,
    StudyRuns,
    TrackedValidation,
    View,
    format_values,
    make_key_slugs,
    mark_synthetic,
)
from search.tracking.targets import TARGET_TRACKING
from search.wording.verdicts import (
    METRIC_TITLES,
    describe_chance_verdict,
    describe_gains,
    select_search_rows,
)
from trials.model_selection.selection import ENSEMBLE, SEARCH, Method

_MIN_CANDIDATES, _MAX_CANDIDATES, _CANDIDATES_PER_STUDY = 6, 20, 96
_NOT_APPLICABLE = "n/a"  # MLflow's Compare page invents a value for a missing parameter
_METHOD_PARAMS = ("method", "family", "classifier", "blended", "outer", "positive", "subjects")
_METHOD_ONLY_KEYS = (
    "kind", "method", "family", "classifier", "blended", "headline", DESCRIPTION_TAG,
    views.SEARCH_TAG,
)  # fmt: skip
_NON_METRIC_COLUMNS = ("subjects", "rows", "split", "plain_bootstrap_low", "plain_bootstrap_high")
_DESCRIPTIONS = {
    "study": "The metrics are the nested estimate for this first search. The report and the tables "
    "are under Artifacts.",
    "method": "The estimate is nested: hyperparameters were selected inside each outer fold. "
    "`repeats_` marks the mean of the train/test repeats. The best of many methods is optimistic.",
    "paper": "**Optimistic.** This follows a published protocol whose shortcuts inflate scores. "
    "Report the nested estimate instead.",
    "repeat": "One train/test split with its own search. The metrics are of the study's headline "
    "method, and the parameters of the best single candidate.",
    "candidate": "**Not performance.** These inner scores were used for model selection, so they "
    "are optimistic.",
    "validation": "The final model on subjects from outside the study.",
}
_SYNTHETIC_WARNING = "**Synthetic data:** these results are no evidence about any disease. "


def build_study_runs(results: Results) -> StudyRuns:
    """Return the study's parent run, and the child runs of all its searches."""
    artifacts = StudyArtifacts(results)
    searches = [_SearchRuns(results, search, artifacts) for search in results.manifest.searches]
    quota = _CANDIDATES_PER_STUDY // len(searches)
    n_candidates = min(max(quota, _MIN_CANDIDATES), _MAX_CANDIDATES)
    children = (
        # Headline runs come first, since the UI shows 100 runs per page.
        *(search.headline_run for search in searches),
        *(run for search in searches for run in search.other_method_runs),
        *(run for search in searches for run in search.build_repeat_runs()),
        *(run for search in searches for run in search.build_candidate_runs(n_candidates)),
    )
    options = results.study.tracking
    parent = _build_parent_run(results, searches, artifacts)
    return StudyRuns(options.experiment, options.share_subjects, parent, children)


def build_validation_run(validation: TrackedValidation, manifest: Manifest) -> RunRecord:
    """Return the run of an external validation of one of the study's models."""
    target_tracking = TARGET_TRACKING[manifest.searches[0].target_type]
    params = {"task": validation.task, "features": validation.features}
    run = _build_run(
        "validation",
        validation.key,
        f"external validation | {validation.task} | {validation.features}",
        validation.synthetic or manifest.synthetic,
        params=params | target_tracking.get_validation_params(validation),
        metrics={
            f"external_{slugify(name).replace('-', '_')}": value
            for name, value in validation.metrics.items()
        },
        tags={"study": manifest.name},
    )
    predictions = Artifact("predictions.csv", format_csv(validation.predictions).encode())
    return replace(
        run,
        artifacts=(predictions, *target_tracking.build_validation_artifacts(validation)),
        private_tags={"tables": ", ".join(validation.tables), **validation.criteria},
    )


def _build_parent_run(
    results: Results, searches: Sequence[_SearchRuns], artifacts: StudyArtifacts
) -> RunRecord:
    """Return the study's run, whose metrics, `task` and `features` are its first search's."""
    manifest, evaluation = results.manifest, results.study.evaluation
    headline, study_name = searches[0].headline_run, searches[0].study_name
    params: dict[str, object] = {
        **{name: value for name, value in headline.params.items() if name not in _METHOD_ONLY_KEYS},
        "searches": len(searches),
        "repeats": evaluation.repeats,
        "refit": evaluation.refit,
        "permutations": evaluation.permutations,
        "seed": results.study.seed,
    }
    tags = {name: value for name, value in headline.tags.items() if name not in _METHOD_ONLY_KEYS}
    tags |= {"identity": manifest.identity, "data_hash": manifest.data_hash}
    tags |= {f"version.{slugify(name)}": version for name, version in manifest.versions.items()}
    metrics = dict(headline.metrics)
    for number, search in enumerate(searches if len(searches) > 1 else (), 1):
        record = search.record
        key = f"{record.metric}.{number}-{slugify(record.task)}-{slugify(record.features)}"
        metrics[key] = search.headline_run.metrics.get(record.metric, math.nan)
    run = _build_run(
        "study", manifest.result_key, study_name, manifest.synthetic, params, metrics, tags
    )
    # The links come first, since the UI collapses all but the first line.
    first_summary, *other_summaries = (search.summary for search in searches)
    revisions = map(describe_revision, manifest.revisions[-1:])
    paragraphs = [first_summary, run.tags[DESCRIPTION_TAG], *revisions, *other_summaries]
    models = tuple(
        artifacts.build_model_record(search.record, " | ".join([*search.name_parts, study_name]))
        for search in searches
    )
    # `runs:/RUN/models/NAME` resolves only among the run's own artifacts.
    model_copies = (Artifact(model.path, model.content, model.is_aggregate) for model in models)
    headline_artifacts = headline.artifacts if len(searches) == 1 else ()
    return replace(
        run,
        tags={**run.tags, DESCRIPTION_TAG: "\n\n".join(paragraphs)},
        artifacts=(*artifacts.list_study_files(), *model_copies, *headline_artifacts),
        private_tags={"folder": str(results.folder)},
        models=models,
        views=tuple(view for search in searches for view in search.headline_run.views),
    )


class _SearchRuns:
    """Builds the runs of one search: one task with one feature set."""

    def __init__(self, results: Results, record: SearchRecord, artifacts: StudyArtifacts) -> None:
        manifest = results.manifest
        self.record, self._results, self._artifacts = record, results, artifacts
        self._target_tracking = TARGET_TRACKING[record.target_type]
        self._index, self._primary_method = manifest.searches.index(record), manifest.primary_method
        self._key = _compute_run_key("search", [manifest.result_key, self._index])
        self._inner_metric = f"inner_{record.metric}"
        version = f"v{len(manifest.revisions) + 1} " if manifest.revisions else ""
        self.study_name = version + manifest.name
        self.name_parts = [  # what distinguishes this search from the study's others
            getattr(record, attribute)
            for attribute in ("features", "task")
            if len({getattr(search, attribute) for search in manifest.searches}) > 1
        ]
        predictions = select_search_rows(results.predictions, record)
        self._predictions = predictions.groupby(["method", "evaluation"])
        self._candidates = select_search_rows(results.candidates, record).set_index("candidate")
        self._comparisons = self._select_rows(results.comparisons)
        self._classes = self._select_rows(results.classes)
        self._repeats = [
            row for row in self._select_rows(results.repeats) if row["evaluation"] == "repeats"
        ]
        links = {"Rank the methods": views.build_methods_view(self._key, record.metric)}
        if self._repeats:
            links["Chart the repeats"] = views.build_repeats_view(self._key, record.metric)
        if len(self._candidates):
            links["Plot the settings"] = views.build_candidates_view(self._key, record.metric)
        headline, *self.other_method_runs = sorted(
            self._build_method_runs(),
            key=lambda run: (run.tags["kind"], "headline" not in run.tags),
        )
        self.summary = _format_summary(record, headline, links)
        description = f"{self.summary}\n\n{headline.tags[DESCRIPTION_TAG]}"
        tags = {**headline.tags, DESCRIPTION_TAG: description}
        self.headline_run = replace(headline, tags=tags, views=tuple(links.values()))

    def build_repeat_runs(self) -> Iterator[RunRecord]:
        if not self._repeats:
            return
        rows = {(row["method"], row["split"]): row for row in self._repeats}
        best_candidates, metric = self._get_best_candidates("repeats"), self.record.metric
        baseline = Method(NO_EMBEDDING, blended=self._primary_method == ENSEMBLE).name
        all_predictions = self._predictions.get_group((self._primary_method, "repeats"))
        for split, predictions in all_predictions.groupby("split"):
            metrics: dict[str, Any] = _extract_metrics(rows[self._primary_method, split], "repeat_")
            metrics[f"repeat_baseline_{metric}"] = rows.get((baseline, split), {}).get(metric)
            params: dict[str, object] = {"repeat": split}
            if split in best_candidates:
                # The prefix keeps these runs out of the candidates' parallel-coordinates chart.
                hyperparameters = self._get_hyperparameters(best_candidates[split])
                params |= {f"winner_{name}": value for name, value in hyperparameters.items()}
            run = self._build_child_run("repeat", f"repeat {split}", params, metrics, {})
            artifacts = self._target_tracking.build_artifacts(predictions, self.record.classes)
            yield replace(run, artifacts=tuple(artifacts))

    def build_candidate_runs(self, n_runs: int) -> Iterator[RunRecord]:
        """Yield at most `n_runs` candidates, in order of rank.

        They are the best candidate on all subjects, the top `n_runs // 3`, and then the best of
        each (embedding, learner) pair, round-robin.
        """
        table = self._candidates.assign(frequent=find_frequently_evaluated(self._candidates))
        table = table[table["searched"]].dropna(subset=self._inner_metric)
        table = table.sort_values(["frequent", self._inner_metric], ascending=False, kind="stable")
        table["rank"] = range(1, len(table) + 1)
        is_best = table.index.isin(self._get_best_candidates("final").values())
        priority = table.groupby(["embedding", "classifier"]).cumcount()
        priority = priority.mask(table["rank"] <= n_runs // 3, -1).mask(is_best, -2)
        selected = table.assign(is_best=is_best)[table.index.isin(priority.nsmallest(n_runs).index)]
        for candidate, row in selected.to_dict("index").items():
            metrics = {
                f"inner_selection_{self.record.metric}": row[self._inner_metric],
                "folds_won": row["wins"],
                "ensemble_weight": row.get("ensemble_weight"),
            }
            params = {"study": self.study_name, **self._get_hyperparameters(candidate)}
            params |= {
                axis: _format_tick(axis, params[name]) for axis, name in views.AXIS_PARAMS.items()
            }
            steps = f"{row['embedding']}+{row['classifier']}"
            key, name = f"candidate {row['rank']}: {steps}", f"#{row['rank']} {steps}"
            tags = {"winner": row["is_best"]}
            yield self._build_child_run("candidate", key, params, metrics, tags, [name])

    def _build_method_runs(self) -> Iterator[RunRecord]:
        rows = self._select_rows(self._results.results)
        repeat_means = {row["method"]: row for row in rows if row["evaluation"] == "repeats"}
        for row in rows:
            method, evaluation = row["method"], row["evaluation"]
            if evaluation == "nested":
                run, prefix = self._build_nested_run(row, repeat_means.get(method, {})), ""
            elif evaluation == "paper":
                key, prefix = f"{method} (paper protocol, optimistic)", "optimistic_"
                params = {name: row[name] for name in _METHOD_PARAMS}
                metrics = _extract_metrics(row, prefix)
                run = self._build_child_run("paper", key, params, metrics, {"optimistic": True})
            else:
                continue
            predictions = self._predictions.get_group((method, evaluation))
            artifacts = (
                *self._target_tracking.build_artifacts(predictions, self.record.classes),
                *self._artifacts.get_figures(self.record, method, evaluation),
            )
            prefixed = (replace(artifact, name=prefix + artifact.name) for artifact in artifacts)
            yield replace(run, artifacts=tuple(prefixed))

    def _build_nested_run(self, row: Row, repeat_means: Row) -> RunRecord:
        record, method = self.record, row["method"]
        params = {name: row[name] for name in _METHOD_PARAMS} | {
            "inner": record.inner,
            "n_features": record.n_features,
            "parts": ", ".join(record.parts) or None,
        }
        class_rows = (class_row for class_row in self._classes if class_row["method"] == method)
        metrics = _extract_metrics(row) | _extract_metrics(repeat_means, "repeats_")
        metrics |= self._target_tracking.get_class_metrics(class_rows, record.classes)
        tags = {name: row[name] for name in ("better_than_chance", "beats_baseline")}
        for gain in self._comparisons:  # the first is over the same method without an embedding
            if (gain["method"], gain["baseline_features"]) == (method, record.features):
                metrics |= self._extract_gain_metrics(gain, "")
                tags |= {"gain_verdict": gain["verdict"], "baseline": gain["baseline"]}
                break
        if method != self._primary_method:
            return self._build_child_run("method", method, params, metrics, tags)
        search_metrics, search_tags = self._summarize_search()
        metrics, tags = metrics | search_metrics, tags | search_tags | {"headline": True}
        name_parts = [*self.name_parts, method]
        return self._build_child_run("method", method, params, metrics, tags, name_parts)

    def _summarize_search(self) -> tuple[dict[str, float], dict[str, object]]:
        """Return the headline's extra metrics and tags: weights, main comparisons and verdicts."""
        weights = self._select_rows(self._results.weights)
        slugs = make_key_slugs(row["part"] for row in weights)
        metrics = {
            f"{name}.{slugs[row['part']]}": row[name]
            for row in weights
            for name in ("weight", "final_weight")
        }
        tags: dict[str, object] = {
            "verdict": " ".join(describe_chance_verdict(self._results, self.record)),
            "gains": " ".join(describe_gains(self._results, self.record)) or None,
        }
        comparisons = {self._name_comparison(row): row for row in self._comparisons if row["main"]}
        for name, slug in make_key_slugs(comparisons).items():
            metrics |= self._extract_gain_metrics(comparisons[name], f".{slug}")
            tags[f"gain_verdict.{slug}"] = comparisons[name]["verdict"]
        return metrics, tags

    def _name_comparison(self, row: Row) -> str:
        if row["baseline_features"] == self.record.features:
            custom = row["baseline"].partition("+")[2]
            if row["method"] == ENSEMBLE:  # its main baselines in this set are all custom
                custom = custom or row["baseline"].removesuffix(f"_{ENSEMBLE}")
            return f"{row['method']} over {custom}" if custom else row["method"]
        suffix = "" if row["baseline"] == row["method"] else f" {row['baseline']}"
        return f"over {row['baseline_features']}{suffix}"

    def _extract_gain_metrics(self, row: Row, suffix: str) -> dict[str, float]:
        names = [name for name in row if name.startswith(f"{self.record.metric}_gain")]
        names.append("people_to_decide")
        return {name + suffix: row[name] for name in names if pd.notna(row[name])}

    def _select_rows(self, table: pd.DataFrame) -> Sequence[Row]:
        return select_search_rows(table, self.record).to_dict("records")

    def _get_best_candidates(self, evaluation: str) -> dict[Any, Any]:
        """Return the id of the best single candidate in each split of `evaluation`."""
        rows = select_search_rows(self._results.winners, self.record)
        rows = rows[(rows["method"] == SEARCH) & (rows["evaluation"] == evaluation)]
        return dict(zip(rows["split"], rows["candidate"], strict=True))

    def _get_hyperparameters(self, candidate: Any) -> dict[str, object]:
        """Return the candidate's columns from `embedding` up to, but excluding, the metric."""
        values = self._candidates.loc[candidate]["embedding" : self._inner_metric].iloc[:-1]
        defaults = dict.fromkeys([*views.AXIS_PARAMS.values(), *values.index], _NOT_APPLICABLE)
        return defaults | values.dropna().to_dict()

    def _build_child_run(
        self, kind: str, key: str, params: Row, metrics: Row, tags: Row, prefix: Sequence[str] = ()
    ) -> RunRecord:
        """Return a run named by `prefix` (by default `key`), followed by `name_parts`."""
        manifest = self._results.manifest
        name = " | ".join(dict.fromkeys([*(prefix or [key]), *self.name_parts]))
        params = {"task": self.record.task, "features": self.record.features, **params}
        tags = {"study": manifest.name, views.SEARCH_TAG: self._key, **tags}
        return _build_run(kind, [self._index, key], name, manifest.synthetic, params, metrics, tags)


def _build_run(
    kind: str, key: object, name: str, synthetic: bool, params: Row, metrics: Row, tags: Row
) -> RunRecord:
    description = (_SYNTHETIC_WARNING if synthetic else "") + _DESCRIPTIONS[kind]
    tags = {"kind": kind, "synthetic": synthetic, DESCRIPTION_TAG: description, **tags}
    return RunRecord(
        key=_compute_run_key(kind, key),
        name=mark_synthetic(name, synthetic),
        tags=format_values(tags),
        params=format_values(params),
        metrics={
            metric: float(value)
            for metric, value in metrics.items()
            if pd.notna(value) and math.isfinite(value)
        },
    )


def _compute_run_key(kind: str, key: object) -> str:
    """Return the digest that identifies a run in existing stores. Its inputs must never change."""
    return hashlib.sha256(json.dumps([kind, key]).encode()).hexdigest()[:16]


def _extract_metrics(row: Row, prefix: str = "") -> dict[str, float]:
    """Return the numeric estimates in one row of the `results` or `repeats` table."""
    return {
        ("" if name.endswith("_optimism") else prefix) + name: value
        for name, value in row.items()
        if type(value) in (int, float) and name not in _NON_METRIC_COLUMNS
    }


def _format_summary(search: SearchRecord, headline: RunRecord, links: Mapping[str, View]) -> str:
    """Return a search's result in Markdown. `RunWriter` replaces each view key with its URL."""
    estimate, low, high = (
        headline.metrics.get(search.metric + suffix, math.nan) for suffix in ESTIMATE_SUFFIXES
    )
    link_list = " · ".join(f"[{title}]({view.key})" for title, view in links.items())
    verdicts = " ".join(headline.tags.get(name, "") for name in ("verdict", "gains")).strip()
    return (
        f"**{_escape_markdown(search.task)}, {_escape_markdown(search.features)}:** {link_list}  \n"
        f"{METRIC_TITLES[search.metric]} {estimate:.2f} ({low:.2f} to {high:.2f}). "
        f"{_escape_markdown(verdicts)}"
    )


def _escape_markdown(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>&|#~@\n\r]|:(?=\S)", lambda match: f"&#{ord(match[0])};", text)


def _format_tick(axis: str, value: object) -> str:
    """Return a value as text, such as "K   6": the chart drops runs from an axis of mixed types.

    Text is sorted lexicographically, so numbers are padded.
    """
    if not isinstance(value, int | float | np.number):
        return str(value)
    integer, point, decimals = np.format_float_positional(float(value), trim="-").partition(".")
    return f"{axis[-1]} {integer:>3}{point}{decimals}"
