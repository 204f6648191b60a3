"""Synthetic cohorts shaped like ADNI. No value in them comes from a real person."""

from collections.abc import Mapping
from types import MappingProxyType

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from search.cohort.names.regions import CORTICAL_REGIONS

LLE_PAPER_SIZES = MappingProxyType({"CN": 137, "sMCI": 93, "cMCI": 97, "AD": 86})
PGDM_PAPER_SIZES = MappingProxyType({"CN": 229, "MCI": 405, "AD": 188})

# Mean initial severity (its standard deviation within a group is 1), and growth per year.
_SEVERITY = {"CN": (0, 0.03), "sMCI": (0.7, 0.1), "MCI": (1.35, 0.2), "cMCI": (1.9, 0.3),
             "AD": (2.65, 0.4)}  # fmt: skip

# Change in the logarithm of a feature per unit of severity.
_ATROPHY = {
    "Hippocampus": -0.065, "Amygdala": -0.065, "Inf-Lat-Vent": 0.15, "entorhinal": -0.05,
    "parahippocampal": -0.025, "fusiform": -0.022, "middletemporal": -0.028,
    "inferiortemporal": -0.025,
}  # fmt: skip

# Typical values for an elderly brain, in mm³ and mm; tuples follow `CORTICAL_REGIONS`.
_PAIRED_VOLUMES = {
    "Lateral-Ventricle": 17000, "Inf-Lat-Vent": 700, "Cerebellum-White-Matter": 13000,
    "Cerebellum-Cortex": 49000, "Thalamus": 6300, "Caudate": 3400, "Putamen": 4600,
    "Pallidum": 1650, "Hippocampus": 3600, "Amygdala": 1400, "Accumbens-area": 480,
    "VentralDC": 3700,
}  # fmt: skip
_MIDLINE_VOLUMES = {"3rd-Ventricle": 1700, "Brain-Stem": 20500}
_CORTICAL_VOLUMES = (
    2200, 1800, 5600, 2700, 1850, 8800, 12300, 9800, 2300, 10800, 6800, 6000, 4700, 10100, 1950,
    3300, 3900, 2100, 3400, 2000, 8600, 2900, 12000, 8700, 2200, 14000, 19500, 11800, 10500, 9400,
    850, 2300, 950, 6500,
)  # fmt: skip
_THICKNESSES = (
    2.35, 2.65, 2.4, 1.8, 3.35, 2.6, 2.3, 2.7, 2.35, 2.1, 2.55, 1.9, 2.35, 2.75, 2.65, 2.25, 2.45,
    2.6, 2.3, 1.55, 1.9, 2.4, 2.35, 2.2, 2.8, 2.25, 2.55, 2.05, 2.6, 2.4, 2.7, 3.55, 2.2, 2.9,
)  # fmt: skip

# Intercept, slope per unit of severity, noise standard deviation, minimum, maximum and step.
_SCORES = {
    "MMSE": (29.0, -1.5, 1.0, 0, 30, 1),
    "ADAS11": (6.5, 3.4, 2.8, 0, 70, 1),
    "CDRSB": (0.2, 1.0, 0.6, 0, 18, 0.5),
    "LIMMTOTAL": (12.5, -3.0, 2.8, 0, 25, 1),
    "LDELTOTAL": (10.5, -3.4, 2.6, 0, 25, 1),
}
_N_SITES = 6
_N_FACTORS = 4
_SHIFT, _RARE_FRACTION = 1.0, 0.3  # of subtypes: in standard deviations; fraction of patients


def _list_features() -> pd.DataFrame:
    """Return one row per generated feature: its column, region, kind and typical value."""
    rows: list[tuple[str, str, str, float]] = [
        (f"{side}-{region}", region, "subcortical", typical)
        for side in ("Left", "Right")
        for region, typical in _PAIRED_VOLUMES.items()
    ]
    rows += [(name, name, "subcortical", typical) for name, typical in _MIDLINE_VOLUMES.items()]
    rows += [
        (f"{side}_{region}_{kind}", region, kind, typical)
        for kind, typicals in (("volume", _CORTICAL_VOLUMES), ("thickness", _THICKNESSES))
        for side in ("lh", "rh")
        for region, typical in zip(CORTICAL_REGIONS, typicals, strict=True)
    ]
    return pd.DataFrame(rows, columns=["column", "region", "kind", "typical"])


PLANTED_REGIONS = tuple(_ATROPHY)
PLANTED_COLUMNS = tuple(_list_features().query("region in @PLANTED_REGIONS")["column"])


def synthetic_cohort(
    seed: int = 0,
    sizes: Mapping[str, int] = LLE_PAPER_SIZES,
    visits: int = 1,
    *,
    months_apart: int = 12,
    incomplete: float = 0.0,
) -> pd.DataFrame:
    """Generate a cohort with 94 regional volumes and 68 cortical thicknesses.

    Of these features, only `PLANTED_COLUMNS` depend on the diagnosis.

    Parameters
    ----------
    seed : int, default=0
        Seed of the random generator.
    sizes : mapping of str to int, default=LLE_PAPER_SIZES
        Number of subjects per diagnosis: any of CN, sMCI, MCI, cMCI and AD.
    visits : int, default=1
        Visits per subject. The first visit's values do not depend on it.
    months_apart : int, default=12
        Months between consecutive visits.
    incomplete : float, default=0.0
        Fraction of rows that have one missing feature. `PGDM_PAPER_SIZES` with three visits and
        0.125 leaves 2,158 complete rows.

    Returns
    -------
    pandas.DataFrame
        One row per visit: ids, diagnosis, demographics, site, clinical scores and features.

    Examples
    --------
    >>> synthetic_cohort(sizes={"CN": 10, "AD": 10}, visits=2).shape
    (40, 177)
    """
    if unknown := set(sizes) - set(_SEVERITY):
        raise ValueError(f"unknown groups {sorted(unknown)}; choose from {', '.join(_SEVERITY)}")
    rng = np.random.default_rng(seed)
    features = _list_features()
    subjects = _generate_subjects(rng, sizes)
    anatomy = _generate_anatomy(rng, subjects, features)
    months = (visit * months_apart for visit in range(visits))
    frames = [_generate_visit(rng, subjects, features, anatomy, month) for month in months]
    table = pd.concat(frames).sort_values(["subject", "months"], ignore_index=True)
    values = table[features["column"]].to_numpy(copy=True)
    incomplete_rows = rng.choice(len(table), round(incomplete * len(table)), replace=False)
    values[incomplete_rows, rng.integers(len(features), size=len(incomplete_rows))] = np.nan
    return table.drop(columns=features["column"]).join(
        pd.DataFrame(values, columns=list(features["column"]))
    )


def _generate_subjects(rng: np.random.Generator, sizes: Mapping[str, int]) -> pd.DataFrame:
    diagnosis = rng.permutation(np.repeat(list(sizes), list(sizes.values())))
    n = len(diagnosis)
    stage, growth = np.array([_SEVERITY[group] for group in diagnosis]).T
    # Standardised within each group, so that class separation varies little by seed.
    noise = pd.Series(rng.normal(size=n)).groupby(diagnosis)
    deviation = ((noise.obj - noise.transform("mean")) / noise.transform("std")).fillna(0)
    male = rng.random(n) < 0.58
    return pd.DataFrame(
        {
            "subject": [f"SYN{number:04d}" for number in range(1, n + 1)],
            "diagnosis": diagnosis,
            "stage": stage,
            "severity": stage + deviation,
            "growth": growth + rng.normal(0, 0.05, n),
            "age": rng.normal(75, 6.5, n).clip(55, 92),
            "sex": np.where(male, "M", "F"),
            "APOE4": rng.binomial(2, 0.15 + 0.12 * stage),
            "site": rng.integers(_N_SITES, size=n),
            "eTIV": np.where(male, 1.63e6, 1.43e6) * np.exp(rng.normal(0, 0.075, n)),
        }
    )


def _generate_anatomy(
    rng: np.random.Generator, subjects: pd.DataFrame, features: pd.DataFrame
) -> NDArray[np.float64]:
    """Return log features, shape (n_subjects, n_features), before effects of age and disease."""
    n = len(subjects)
    thickness = (features["kind"] == "thickness").to_numpy()
    fluid = features["region"].str.contains("Vent(?!ral)").to_numpy()
    region, regions = pd.factorize(features["region"])
    pair, pairs = pd.factorize(features["region"] + features["kind"])
    loadings = rng.normal(0, 0.25, (_N_FACTORS, len(regions)))[:, region]
    loadings[0] = np.where(fluid, -0.4, 0.45)  # a thin cortex accompanies wide ventricles
    variation = (
        rng.normal(size=(n, _N_FACTORS)) @ loadings
        + 0.3 * rng.normal(size=(n, len(regions)))[:, region]
        + 0.5 * rng.normal(size=(n, len(pairs)))[:, pair]
        + 0.5 * rng.normal(size=(n, len(features)))
        + 0.15 * rng.normal(size=(_N_SITES, len(features)))[subjects["site"]]
    )
    std = np.select([thickness, fluid], [0.055, 0.3], 0.095)
    head_effect = np.outer(np.log(subjects["eTIV"] / 1.54e6), np.where(thickness, 0, 0.75))
    return np.log(features["typical"].to_numpy()) + head_effect + std * variation


def _generate_visit(
    rng: np.random.Generator,
    subjects: pd.DataFrame,
    features: pd.DataFrame,
    anatomy: NDArray[np.float64],
    months: int,
) -> pd.DataFrame:
    years = months / 12
    age = subjects["age"] + years
    progress = subjects["growth"] * years
    fluid = features["region"].str.contains("Vent(?!ral)").to_numpy()
    values = np.exp(
        anatomy
        + np.outer(age - 75, np.where(fluid, 0.022, -0.003))
        + np.outer(subjects["severity"] + progress, features["region"].map(_ATROPHY).fillna(0))
        + rng.normal(0, 0.012, anatomy.shape)
    )
    values = np.where(features["kind"] == "thickness", values.round(3), values.round(1))
    columns = {
        "id": subjects["subject"] + f"_m{months:02d}",
        "subject": subjects["subject"],
        "diagnosis": subjects["diagnosis"],
        "synthetic": "yes",
        "months": months,
        "age": age.round(1),
        "sex": subjects["sex"],
        "APOE4": subjects["APOE4"],
        "site": "site" + (subjects["site"] + 1).astype(str),
        "eTIV": subjects["eTIV"].round(),
    }
    # Scores track the diagnosis more closely than anatomy does, because it is based on them.
    impairment = 0.7 * subjects["stage"] + 0.3 * subjects["severity"] + 2.5 * progress
    for name, (intercept, slope, noise, minimum, maximum, step) in _SCORES.items():
        score = intercept + slope * impairment + rng.normal(0, noise, len(subjects))
        columns[name] = ((score / step).round() * step).clip(minimum, maximum) + 0.0
    return pd.DataFrame(columns).join(pd.DataFrame(values, columns=list(features["column"])))


def make_subtypes_cohort(seed: int = 0, size: int = 80) -> pd.DataFrame:
    """Generate a cohort in which a nonlinear embedding outperforms a linear classifier.

    Two patient subtypes deviate from the controls in opposite directions, so no hyperplane
    separates the controls from all patients.

    Parameters
    ----------
    seed : int, default=0
        Seed of the random generator.
    size : int, default=80
        Number of controls, and of patients.

    Returns
    -------
    pandas.DataFrame
        One row per subject: ids, diagnosis and 68 cortical thicknesses.

    Examples
    --------
    >>> make_subtypes_cohort(size=10).shape
    (20, 72)
    """
    rng = np.random.default_rng(seed)
    table = synthetic_cohort(seed, {"CN": 2 * size})
    features = table.filter(regex="_thickness$")
    pattern = rng.choice([-_SHIFT, _SHIFT], features.shape[1]) * features.std().to_numpy()
    is_patient = rng.permutation(len(table)) < size
    subtype = np.where(rng.random(len(table)) < _RARE_FRACTION, -1, 1) * is_patient
    shifted = (features + np.outer(subtype, pattern)).round(3)
    metadata = table[["id", "subject", "diagnosis", "synthetic"]]
    return metadata.assign(diagnosis=np.where(is_patient, "AD", "CN")).join(shifted)
