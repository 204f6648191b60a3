"""Classify, bin and test the descriptive variables of a cohort, such as age, sex and site."""

import numpy as np
import pandas as pd
import scipy

from search.cohort.model import Cohort
from trials.dataset import IntArray

MAX_INTEGER_CODES = 3  # an integer column with so few values is categorical, as sex and APOE4 are
MAX_SITES = 200
MIN_EXPECTED_COUNT = 5  # per cell, for the chi-squared approximation to hold
N_RANDOM_TABLES = 9999


def classify_variable(values: pd.Series, rows: IntArray) -> tuple[str, pd.Series]:
    """Return ("number", values) or ("category", values as text), judged on `rows`."""
    observed = values.iloc[rows].dropna()
    is_numeric = pd.api.types.is_numeric_dtype(values)
    if is_numeric and (observed.nunique() > MAX_INTEGER_CODES or (observed % 1).any()):
        return "number", values
    return "category", _format_levels(values)


def get_site_variables(cohort: Cohort) -> dict[str, pd.Series]:
    """Return the study's site, then the other possible sites, as text for every cohort row."""
    sites = {cohort.site: _format_levels(cohort.table[cohort.site])} if cohort.site else {}
    for name, values in cohort.possible_sites.items():
        sites.setdefault(name, pd.Series(values).replace("", None))
    return {name: values for name, values in sites.items() if 1 < values.nunique() <= MAX_SITES}


def bin_into_tertiles(values: pd.Series) -> pd.Series:
    """Return each value's tertile as a range, such as "62 to 71". Ties can merge tertiles."""
    codes = pd.Series(np.searchsorted(values.quantile([1 / 3, 2 / 3]), values), values.index)
    ranges = values.groupby(codes).agg(["min", "max"]).dropna()
    names = {
        code: " to ".join(dict.fromkeys(f"{bound:.4g}" for bound in bounds))
        for code, *bounds in ranges.itertuples()
    }
    dtype = pd.CategoricalDtype(list(dict.fromkeys(names.values())))
    return codes.map(names).where(values.notna()).astype(dtype)


def predict_from_variable(y: pd.Series, values: pd.Series, kind: str) -> pd.Series:
    """Return a score for `y`: its mean at each level of a category, or the number itself."""
    return y.groupby(values).transform("mean") if kind == "category" else values


def compare_samples(samples: list[pd.Series], kind: str, seed: int) -> tuple[str | None, float]:
    """Return the name of the applicable test and its two-sided p-value, or (None, NaN)."""
    if len(samples) < 2 or min(map(len, samples)) < 2 or pd.concat(samples).nunique() < 2:
        return None, np.nan
    if kind != "category":
        moments = [(sample.mean(), sample.std(), len(sample)) for sample in samples]
        if not any(std for _, std, _ in moments):
            return None, np.nan
        if len(samples) > 2:
            return "analysis of variance", scipy.stats.f_oneway(*samples).pvalue
        welch = scipy.stats.ttest_ind_from_stats(*moments[0], *moments[1], equal_var=False)
        return "Welch's t-test", welch.pvalue
    counts = pd.DataFrame([sample.value_counts() for sample in samples]).fillna(0).to_numpy(int)
    if counts.shape == (2, 2):
        return "Fisher's exact test", scipy.stats.fisher_exact(counts).pvalue
    chi2 = scipy.stats.chi2_contingency(counts)
    expected = chi2.expected_freq
    if expected.min() >= MIN_EXPECTED_COUNT:
        return "chi-squared test", chi2.pvalue
    rng = np.random.default_rng(seed)
    null_tables = scipy.stats.random_table(counts.sum(axis=1), counts.sum(axis=0), seed=rng)
    statistics = ((null_tables.rvs(N_RANDOM_TABLES) - expected) ** 2 / expected).sum(axis=(1, 2))
    p_value = (1 + np.sum(statistics >= chi2.statistic - 1e-9)) / (1 + N_RANDOM_TABLES)
    return "chi-squared test by simulation", p_value


def _format_levels(values: pd.Series) -> pd.Series:
    is_numeric = pd.api.types.is_numeric_dtype(values)
    return values.map("{:.15g}".format, na_action="ignore") if is_numeric else values
