"""Do intervals and verdicts hold? Usage: interval_coverage.py [N_COHORTS [CELL...]].

Each cohort goes through a study's own plan, solvers and tables. The truth is the metric of its
final models on many more subjects of the same population.
"""

import sys
from dataclasses import dataclass, field
from functools import cache
from types import SimpleNamespace

import numpy as np
import pandas as pd
from harness import CORES, GENERATED, MISSED
from joblib import Parallel, delayed
from nuisance_populations import DATA_OPTIONS, draw_subjects
from populations import FEATURES, draw_population
from stress_populations import STRESS_OPTIONS, draw_stress_cohort
from threadpoolctl import threadpool_limits

from search import Study
from search.analysis.comparisons import build_comparisons_table
from search.analysis.model_parts import fit_model_parts
from search.analysis.performance import build_results_table
from search.execution import InProcessExecutor
from search.planning.builder import build_plan
from search.runner import run_rounds
from search.terminal import Terminal
from trials.model_selection.selection import Method

N_TEST_SUBJECTS = 1500  # of each class
FIRST_SEED = 10_000  # lower seeds were used to develop the methods
METHODS = [Method(blended=True), Method(), *(Method(f, blended=True) for f in ("none", "lle"))]
EMBEDDINGS = {"none": {}, "lle": {"neighbors": [12], "dimensions": [2, 5]}}


@dataclass(frozen=True)
class Cell:
    kind: str
    strength: float
    sizes: tuple[int, ...]
    visits: int = 1
    evaluation: dict = field(default_factory=dict)
    default_space: bool = False
    single_visit_controls: bool = False


LINEAR, CURVED = 1.1, 0.105
CELLS = {
    **{f"noise-{2 * n}": Cell("linear", 0, (n, n)) for n in (20, 50)},
    **{f"linear-{2 * n}": Cell("linear", LINEAR, (n, n)) for n in (20, 50)},
    **{f"curved-{2 * n}": Cell("curved", CURVED, (n, n)) for n in (20, 50)},
    "strong-100": Cell("linear", 2.2, (50, 50)),
    "unequal-100": Cell("linear", LINEAR, (80, 20)),
    "folds-100": Cell("linear", LINEAR, (50, 50), evaluation={"outer": 10, "inner": 10}),
    "visits-50": Cell("linear", LINEAR, (25, 25), visits=3),
    "noise-visits-50": Cell("linear", 0, (35, 15), visits=4, single_visit_controls=True),
    "classes-60": Cell("linear", LINEAR, (20, 20, 20)),
    "regression-noise-60": Cell("linear", 0, (60,)),
    "regression-60": Cell("linear", 1.5, (60,)),
    # Leave-one-out would take twenty times as long at this size.
    "noise-400": Cell("linear", 0, (200, 200), evaluation={"outer": 20}),
    "linear-400": Cell("linear", LINEAR, (200, 200), evaluation={"outer": 20}),
    "curved-400": Cell("curved", 0.085, (200, 200), evaluation={"outer": 20}),
    "default-60": Cell("linear", LINEAR, (30, 30), evaluation={"outer": 10}, default_space=True),
}
FOLDS, SITES = {"outer": 5}, {"outer": "site"}
# In a noise cell, the features tell nothing about the label at equal nuisance variables.
CELLS |= {
    "noise-zero-inflated-120": Cell("zero-inflated", 0, (60, 60), evaluation=FOLDS),
    "noise-ordinal-120": Cell("ordinal", 0, (60, 60), evaluation=FOLDS),
    "noise-ordinal-combat-120": Cell("ordinal-sites", 0, (60, 60), evaluation=FOLDS),
    "noise-missing-120": Cell("missing", 0, (60, 60), evaluation=FOLDS),
    "noise-age-effect-120": Cell("age-effect", 0, (60, 60), evaluation=FOLDS),
    "regression-noise-age-effect-120": Cell("age-effect", 0, (120,), evaluation=FOLDS),
    "noise-new-sites-120": Cell("site-specific", 0, (60, 60), evaluation=SITES),
    "linear-new-sites-120": Cell("site-common", 1.5, (60, 60), evaluation=SITES),
    "linear-confound-120": Cell("continuous", 1.0, (60, 60), evaluation=FOLDS),
}
TEN_FOLDS = {"outer": 10}
CELLS |= {
    "regression-lognormal-100": Cell("lognormal", 3, (100,), evaluation=TEN_FOLDS),
    "regression-heavy-tailed-100": Cell("heavy-tailed", 2, (100,), evaluation=TEN_FOLDS),
    "combined-adjusting-100": Cell("adjusting", 2.2, (50, 50), evaluation=FOLDS),
    "combined-useless-100": Cell("useless", 1.5, (50, 50), evaluation=FOLDS),
}


def draw_cohort(cell: Cell, seed: int) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return a cohort, and many new subjects of its population."""
    if cell.kind in STRESS_OPTIONS:
        return draw_stress_cohort(cell.kind, cell.strength, sum(cell.sizes), seed)
    if cell.kind in DATA_OPTIONS:
        n_new = [N_TEST_SUBJECTS] * len(cell.sizes)
        return (
            draw_subjects(cell.kind, cell.strength, cell.sizes, seed),
            draw_subjects(cell.kind, cell.strength, n_new, seed, is_new=True),
        )
    population = draw_population(
        cell.kind, cell.strength, np.add(cell.sizes, N_TEST_SUBJECTS), cell.visits, seed
    )
    by_class = population.groupby(
        "dx" if len(cell.sizes) > 1 else np.zeros(len(population)), sort=False
    )
    cohort = population[by_class.cumcount() < cell.visits * np.take(cell.sizes, by_class.ngroup())]
    new = population.drop(cohort.index).drop_duplicates("subject")
    if cell.single_visit_controls:
        cohort = cohort[(cohort["dx"] != "CN") | ~cohort.duplicated("subject")]
    return cohort, new


def run_cohort(cell: Cell, seed: int):
    """Return one cohort's search results, its plan, and a function for the true metrics."""
    cohort, new = draw_cohort(cell, seed)
    features = [name for name in FEATURES if name in cohort]
    data = {"tables": [cohort], "features": features, "include": features}
    data |= STRESS_OPTIONS.get(cell.kind, {})
    # Trees read a nuisance variable where linear models cannot.
    embeddings = EMBEDDINGS | {"trees": {}} if cell.kind in DATA_OPTIONS else EMBEDDINGS
    if isinstance(data["features"], dict):  # the question is about feature sets
        embeddings = {"none": {}}
    classifiers = ["lda" if len(cell.sizes) > 1 else "ridge"]
    plan = build_plan(
        Study(
            data=GENERATED | data | DATA_OPTIONS.get(cell.kind, {}),
            space={}
            if cell.default_space
            else {"embeddings": embeddings, "classifiers": classifiers},
            evaluation={"importance": False, "repeats": 0} | cell.evaluation,
            seed=seed,
        )
    )
    store = SimpleNamespace(results={})
    store.add_trial = lambda arrays, _: store.results.update(arrays)
    searches = run_rounds(plan, store, InProcessExecutor(), Terminal(quiet=True))
    results = searches[0]
    results.methods = {n: m for n, m in results.methods.items() if m in METHODS or m.blended}
    classes = results.search.task.classes
    values = pd.Index(classes).get_indexer(new["dx"]) if classes else new["dx"].to_numpy()
    target = type(results.target)(**vars(results.target) | {"values": values})
    (final,) = results.search.get_split_indices("final")

    @cache
    def compute_true_metrics(method: str, features: str = results.search.features) -> dict:
        (source,) = (item for item in searches if item.search.features == features)
        parts, layouts, *_ = fit_model_parts(source, method, final, 0.0)
        scores = sum(
            part.pipeline.score(layout.extract_features(new))
            for part, layout in zip(parts, layouts.values() or [source.search.layout], strict=True)
        )
        return target.compute_metrics(scores, source.select_candidates([method], final)[0].offset)

    return searches, plan, compute_true_metrics


def evaluate_cohort(cell: Cell, seed: int) -> dict:
    with threadpool_limits(1):
        searches, plan, compute_true_metrics = run_cohort(cell, seed)
        results = searches[0]
        rows = build_results_table(results, plan.cohort, pd.DataFrame()).set_index("method")
        gains = (
            build_comparisons_table(searches, plan.study.evaluation)
            .query("main")
            .reset_index(drop=True)
        )
        metric, row = results.target.metric, rows.loc["ensemble"]
        true_gains = np.array(
            [
                compute_true_metrics(gain.method)[metric]
                - compute_true_metrics(gain.baseline, gain.baseline_features)[metric]
                for gain in gains.itertuples()
            ]
        )
        # The gain of LLE over no embedding, or of a combined set over its first part.
        headline = 0 if results.search.parts else gains["method"].tolist().index("lle_ensemble")

        def covers(method: str, name: str) -> bool:
            low, high = rows.loc[method, [f"{name}_low", f"{name}_high"]]
            return low <= compute_true_metrics(method)[name] <= high

        low, high = gains[f"{metric}_gain_low"], gains[f"{metric}_gain_high"]
        helps, useless = gains["verdict"] == "helps", gains["verdict"] == "no useful gain"
        return {
            "true": compute_true_metrics("ensemble")[metric],
            "nested": row[metric],
            "covered": covers("ensemble", metric),
            "width": row[f"{metric}_high"] - row[f"{metric}_low"],
            "search covered": covers("search", metric) if "search" in rows.index else np.nan,
            **{f"{name} covered": covers("ensemble", name) for name in ("mae", "r") if name in row},
            "signal": row["better_than_chance"],
            "association": row["permutation_p"] <= 0.05,
            "adjusted": row.get(f"{metric}_adjusted", np.nan),
            "true gain": true_gains[headline],
            "gain covered": np.mean((low <= true_gains) & (true_gains <= high)),
            "helps": helps[headline],
            "people to decide": gains["people_to_decide"][headline],
            "false helps": (helps & (true_gains <= 0)).any(),
            "false no gain": (useless & (true_gains >= plan.study.evaluation.margin)).any(),
        }


def check_target(name: str, value: float, target: float, at_most: bool = False) -> None:
    met = value <= target if at_most else value >= target
    bound = "≤" if at_most else "≥"
    print(f"  {name}: {value:.3f} (target {bound} {target:.3g}: {'met' if met else MISSED})")


def print_report(table: pd.DataFrame, n_cohorts: int) -> None:
    print(f"{n_cohorts} synthetic cohorts in each cell\n{table.round(3).to_string(na_rep='')}")
    false_claims = 0.05 + 1.96 * np.sqrt(0.05 * 0.95 / n_cohorts)  # 5%, within sampling error
    check_target("least coverage", table["covered"].min(), 0.92)
    check_target("mean coverage", table["covered"].mean(), 0.94)
    check_target("least coverage of a gain", table["gain covered"].min(), 0.9)
    for name in ("false helps", "false no gain"):
        check_target(f"most {name}", table[name].max(), false_claims, at_most=True)
    for name, row in table.iterrows():
        if "noise" in name:
            check_target(f"false signal, {name}", row["signal"], false_claims, at_most=True)
        if name == "combined-adjusting-100":
            check_target("adjusting covariate found", row["helps"], 0.8)
        if name == "linear-100":
            check_target("width at 100 subjects", row["width"], 0.27, at_most=True)
            check_target("signal found at 100 subjects", row["signal"], 0.65)
        if name in ("curved-100", "curved-400"):
            check_target(f"gain found, {name}", row["helps"], 0.3 if name == "curved-100" else 0.85)


if __name__ == "__main__":
    n_cohorts = int(sys.argv[1]) if sys.argv[1:] else 200
    means = {}
    for name in sys.argv[2:] or CELLS:
        cohorts = Parallel(CORES)(
            delayed(evaluate_cohort)(CELLS[name], FIRST_SEED + index) for index in range(n_cohorts)
        )
        table = pd.DataFrame(cohorts).astype(float)
        sizes = table.pop("people to decide").quantile([0.1, 0.5, 0.9])
        means[name] = pd.concat([table.mean(), sizes.rename("to decide, {:.0%}".format)])
        print(name, means[name].round(3).to_dict(), file=sys.stderr, flush=True)
    print_report(pd.DataFrame(means).T, n_cohorts)
