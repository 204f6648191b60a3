import re
import shlex

import numpy as np
import pytest

from search.cohort import resolve_tasks
from search.config.messages import StudyError

N_ROWS = 200
PAIR_RULES = {  # (first, second, random mask) -> (second, label)
    "equal": lambda a, b, mask: (np.where(mask, a + b / 30, a), mask),
    "fixed interval": lambda a, b, mask: (a + np.where(mask, b / 30, 5), mask),
    "order": lambda a, b, mask: (b, a < b),
    "ratio": lambda a, b, mask: (b * 100, a / b > 1.05),
}


@pytest.mark.parametrize(
    ("rule", "n_columns"), [*((rule, 8) for rule in PAIR_RULES), ("equal", 1200)]
)
def test_pair_that_determines_the_label_is_rejected(rule, n_columns, make_noise_table, load_tables):
    rng = np.random.default_rng(1)
    first, second = rng.normal(70, 8, (2, N_ROWS)).round(2)
    second, is_case = PAIR_RULES[rule](first, second, rng.random(N_ROWS) < 0.3)
    table = make_noise_table(N_ROWS, n_columns).assign(group=is_case)
    table.insert(n_columns // 2, "it's b", second)
    table.insert(n_columns // 2, "a", first)
    with pytest.raises(StudyError, match="""'a' and "it's b" together""") as error:
        resolve_tasks(load_tables(table), None, None)
    suggestions = re.findall(r"\(--(\w+) (.*?)\)", str(error.value))
    assert [option for option, _ in suggestions] == ["exclude", "include"]
    for option, arguments in suggestions:
        assert resolve_tasks(load_tables(table, **{option: shlex.split(arguments)}), None, None)


def test_pair_that_determines_a_regression_label_is_rejected(make_noise_table, load_tables):
    table = make_noise_table(60)
    with pytest.raises(StudyError, match="'m2' and 'm7' together"):
        resolve_tasks(load_tables(table.assign(group=table["m2"] - table["m7"])), None, None)


@pytest.mark.parametrize("seed", range(3))
def test_strong_asymmetry_is_not_leakage(seed, make_noise_table, load_tables):
    table = make_noise_table(N_ROWS, seed=seed)
    table["m1"] = table["m0"] + table["m1"] / 5 - 1.0 * (table["group"] == "AD")
    assert resolve_tasks(load_tables(table), None, None)


def test_event_time_is_known_by_its_distribution(make_noise_table, load_tables):
    rng = np.random.default_rng(0)
    event, censoring = rng.exponential(900, N_ROWS), rng.uniform(700, 1800, N_ROWS)
    table = make_noise_table(N_ROWS).assign(group=event < censoring)
    with pytest.raises(StudyError, match="'Tage' is distributed as a time to the event"):
        resolve_tasks(load_tables(table.assign(Tage=np.fmin(event, censoring))), None, None)
    marker = rng.lognormal(np.where(table["group"], 0, 1.8), 1)
    assert resolve_tasks(load_tables(table.assign(marker=marker)), None, None)
