"""Count false alarms on clean cohorts: errors, and inferred groups or codes that do not exist.

Usage: false_alarms.py [N_COHORTS [FIRST_SEED]]. The rules were tuned on seeds below 100,000.

A cohort is clean if no column is a site, a missing-value code or a copy of the label, and its
only grouping is the subject of repeated visits. Age, sex and scores may predict the label.
"""

import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
from harness import MISSED, create_temporary_directory
from scipy.special import expit

from search.cohort import load_cohort, resolve_tasks
from search.config.data import DataConfig
from search.config.messages import StudyError

MAX_FALSE_ALARM_RATE = 0.01
# Each maps standard normal values, shape (n_rows, n_columns), to one type of feature.
DISTRIBUTIONS = {
    "z": lambda z, rng: z.round(rng.integers(2, 6)),
    "thickness": lambda z, rng: (2.5 + 0.2 * z).round(rng.integers(2, 4)),
    "volume": lambda z, rng: (10 ** rng.uniform(2.3, 4.5, z.shape[1]) * (1 + 0.12 * z)).round(),
    "skewed": lambda z, rng: np.exp(rng.normal(3, 1) + rng.uniform(0.4, 1.5) * z).round(2),
    "count": lambda z, rng: rng.poisson(np.exp(rng.uniform(0, 5) + rng.uniform(0.2, 1.2) * z)),
    "signed": lambda z, rng: (rng.uniform(2, 30) * np.sinh(0.7 * z)).round(),
    "zero_inflated": lambda z, rng: (50 * np.expm1((z + rng.uniform(-0.5, 1)).clip(0))).round(1),
    "percent": lambda z, rng: np.minimum(100, 85 + 12 * z).round(rng.integers(0, 2)),
    "rating": lambda z, rng: np.clip(3 + 1.3 * z, 1, rng.choice([5, 7, 10])).round(),
    "genotype": lambda z, rng: np.digitize(z, np.sort(rng.uniform(-0.5, 1.8, 2))),
}  # fmt: skip
ID_FORMATS = [
    "{number}", "{random}", "S{number:04d}", "sub-{number:03d}", "STUDY_2021_{number:04d}",
    "{random:x}", "{letters}{random}", "P-{random}-{letters}",
]  # fmt: skip


def generate_ids(n_subjects: int, rng: np.random.Generator) -> np.ndarray:
    template = rng.choice(ID_FORMATS)
    numbers = 1_000_000 + rng.choice(9_000_000, n_subjects, replace=False)
    letters = map("".join, rng.choice(list("ABCDEFGHJKLMNPRSTW"), (n_subjects, 2)))
    return np.array(
        [
            template.format(number=index, random=number, letters=pair)
            for index, (number, pair) in enumerate(zip(numbers, letters, strict=True), 1)
        ]
    )


def generate_covariates(age: np.ndarray, risk: np.ndarray, rng: np.random.Generator) -> dict:
    """Return a random subset of columns, one value per subject. `age` and `risk` are z-scores."""
    n_subjects = len(age)

    def draw_score() -> np.ndarray:
        return rng.uniform(0, 0.8) * risk + rng.normal(size=n_subjects)

    columns = {
        "age": (68 + 8 * age).round(rng.integers(0, 2)),
        "sex": np.array([["F", "M"], [1, 2]][rng.integers(2)])[(draw_score() > 0).astype(int)],
        "education": np.clip(14 - 3 * draw_score(), 4, 22).round(),
        "MMSE": np.clip(27 - 2 * draw_score(), 0, 30).round(),
        "fluency": np.maximum(18 - 5 * draw_score(), 0).round(),
        "smoker": np.array(["no", "yes"])[(draw_score() > 0.7).astype(int)],
        "stage": np.array(["I", "II", "III", "IV"])[np.digitize(draw_score(), [-0.7, 0, 0.9])],
        "APOE": rng.choice(["3/3", "3/4", "2/3", "4/4"], n_subjects, p=[0.55, 0.28, 0.1, 0.07]),
        "occupation": rng.choice([f"job {letter}" for letter in "abcdefghijkl"], n_subjects),
        "heart_rate": rng.normal(72, 11, n_subjects).round(),
    }
    return {name: column for name, column in columns.items() if rng.random() < 0.4}


def generate_cohort(seed: int) -> tuple[pd.DataFrame, int]:
    """Return a clean table whose label is `outcome`, and its number of subjects."""
    rng = np.random.default_rng(seed)
    n_subjects, n_features = np.exp(rng.uniform(np.log([30, 4]), np.log([1500, 200]))).astype(int)
    factors = rng.normal(size=(n_subjects, rng.integers(2, 9)))
    age = 0.5 * factors[:, 1] + 0.87 * rng.normal(size=n_subjects)
    effect = rng.choice([0, 0.3, 0.6, 0.8])
    risk = effect * factors[:, 0] + np.sqrt(1 - effect**2) * rng.normal(size=n_subjects)
    outcomes = [
        np.where(risk > np.quantile(risk, rng.uniform(0.35, 0.75)), "AD", "CN"),
        (risk > np.median(risk)).astype(int),
        np.array(["CN", "MCI", "AD"])[np.digitize(risk, np.quantile(risk, [0.4, 0.7]))],
        (50 + 10 * risk).round(1),
        np.exp(2 + 0.6 * risk).round(2),
        (100 * expit(risk)).round(),
    ]
    columns = {"id": generate_ids(n_subjects, rng), "outcome": outcomes[rng.integers(6)]}
    table = pd.DataFrame(columns | generate_covariates(age, risk, rng))
    loadings = rng.normal(0, rng.uniform(0.1, 0.6), (factors.shape[1], n_features))
    values = factors @ loadings + rng.normal(size=(n_subjects, n_features))
    values /= np.sqrt(1 + (loadings**2).sum(axis=0))

    if rng.random() < 0.3:
        rows = np.repeat(np.arange(n_subjects), rng.integers(1, 5, n_subjects))
        table = table.iloc[rows].reset_index(drop=True).rename(columns={"id": "subject"})
        table.insert(1, "visit", table.groupby("subject").cumcount() + 1)
        values = 0.93 * values[rows] + 0.37 * rng.normal(size=(len(rows), n_features))
    elif rng.random() < 0.1:
        table = table.drop(columns="id")

    blocks, missing_rate = [table], rng.choice([0, 0, 0.01, 0.05])
    names = rng.choice(list(DISTRIBUTIONS), rng.integers(1, 4), replace=False)
    for prefix, name, z in zip("xyz", names, np.array_split(values, len(names), 1), strict=False):
        block = pd.DataFrame(DISTRIBUTIONS[name](z, rng)).add_prefix(f"{prefix}{name[:3]}")
        blocks.append(block.mask(rng.random(z.shape) < missing_rate))
    table = pd.concat(blocks, axis=1)
    if rng.random() < 0.3:  # cases are often listed before controls
        table = table.sort_values("outcome", kind="stable")
    return table, n_subjects


def find_false_alarms(path: Path, n_subjects: int) -> dict[str, str]:
    """Read the table with default options, and return a description of each type of false alarm."""
    try:
        cohort = load_cohort(DataConfig(tables=[path], label="outcome"))
        resolve_tasks(cohort, None, None)
    except StudyError as error:
        return {"error": str(error)}
    alarms = {}
    if (n_groups := len(set(cohort.groups))) != n_subjects:
        alarms["group"] = f"{n_groups} groups of {n_subjects} subjects; {cohort.data.family}"
    if cohort.possible_sites:
        alarms["site"] = ", ".join(cohort.possible_sites)
    if cohort.data.missing:
        alarms["code"] = ", ".join(cohort.data.missing)
    return alarms


def count_false_alarms(seeds: range) -> None:
    counts, n_affected = Counter(), 0
    with create_temporary_directory() as directory:
        for seed in seeds:
            table, n_subjects = generate_cohort(seed)
            arrow_table = pa.Table.from_pandas(table, preserve_index=False)
            pyarrow.csv.write_csv(arrow_table, directory / "cohort.csv")
            alarms = find_false_alarms(directory / "cohort.csv", n_subjects)
            for alarm_type, description in alarms.items():
                print(f"seed {seed}, {table.shape}, {alarm_type}: {description[:200]}", flush=True)
            counts.update(alarms.keys())
            n_affected += bool(alarms)
    rate = n_affected / len(seeds)
    verdict = "met" if rate <= MAX_FALSE_ALARM_RATE else MISSED
    print(", ".join(f"{counts[name]} {name}s" for name in ("error", "group", "site", "code")))
    print(f"  {n_affected} of {len(seeds):,} cohorts: {rate:.1%} (target ≤ 1%: {verdict})")


if __name__ == "__main__":
    n_cohorts = int(sys.argv[1]) if len(sys.argv) > 1 else 1000
    first_seed = int(sys.argv[2]) if len(sys.argv) > 2 else 100_000
    count_false_alarms(range(first_seed, first_seed + n_cohorts))
