import pytest

from search.cohort import format_overview
from search.cohort.summary import abbreviate_names


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["m1", "m2", "m3", "m5", "m6", "tau"], ["m{1..3}", "m5", "m6", "tau"]),
        (
            ["Left-Caudate", "Left-CA", "Right-Caudate", "CSF"],
            ["{Left,Right}-Caudate", "Left-CA", "CSF"],
        ),
        ([f"{s}_{n}_area" for s in ("lh", "rh") for n in "ab"], ["{lh,rh}_{a,b}_area"]),
    ],
)
def test_abbreviate_names_keeps_every_name(names, expected):
    assert abbreviate_names(names) == expected


def test_overview_lists_column_roles_by_table(subject_table, load_tables, save_table):
    cohort = load_tables(
        save_table(subject_table, "a.csv"),
        save_table(subject_table[["id"]].assign(MMSE=29), "b.csv"),
        exclude="t*",
    )
    assert list(format_overview(cohort, verbose=True))[:8] == [
        "Read a.csv (CSV): 40 rows, 8 columns, 40 matched",
        "  4 features: size, depth, pace, load",
        "  an id: id",
        "  the label: group",
        "  listed under `exclude`: town, tilt",
        "Read b.csv (CSV): 40 rows, 2 columns, 40 matched",
        "  an id: id",
        "  a diagnostic score: MMSE",
    ]
    assert cohort.notices[0].startswith("b.csv gives no feature")
