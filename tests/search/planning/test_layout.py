"""The corrections that a feature layout records, on synthetic features."""

import numpy as np

from search import Study
from search.cohort import load_cohort
from search.planning.layout import FeatureLayout
from tests.studies import generate_table, make_data_options

VOLUMES = ("Left-Hippocampus", "Right-Amygdala", "lesion VOLUME")
NON_VOLUMES = ("lh_entorhinal_thickness", "years", "tau")


def make_layout(features, rows=None, overrides=(), **options):
    table = generate_table(n_features=7)
    table.columns = [*table.columns[:3], *VOLUMES, *NON_VOLUMES, "eTIV"]
    table.iloc[:, 3:] += 10
    table["centre"] = ["a", "b"] * 17 + ["c", "c"]
    data = make_data_options(
        table, features={"set": {"columns": list(features), **dict(overrides)}}, **options
    )
    return FeatureLayout.from_cohort(load_cohort(Study(data=data).data), "set", rows)


def test_only_volumes_are_corrected_for_head_size():
    layout = make_layout([*VOLUMES, *NON_VOLUMES, "eTIV"], head_size="eTIV")
    assert set(layout.scaled_by_head) == set(VOLUMES)


def test_confound_or_site_among_the_features_still_corrects_the_others():
    options = {"confounds": ["years"], "site": "centre", "harmonize": True}
    layout = make_layout([*VOLUMES, "years", "centre"], **options)
    assert (layout.confounds, layout.site) == (("years",), "centre")
    assert (set(layout.corrected), set(layout.uncorrected)) == (set(VOLUMES), {"years", "centre"})
    assert layout.harmonized == ("a", "b")
    assert make_layout(VOLUMES, np.arange(0, 36, 2), **options).harmonized == ()
    confound_only = make_layout(["years"], **options)
    assert (confound_only.confounds, confound_only.site, confound_only.corrected) == ((), None, ())


def test_feature_set_corrections_override_the_study():
    overrides = {"confounds": ["tau"], "head_size": "eTIV", "harmonize": False}
    layout = make_layout(
        VOLUMES, overrides=overrides, confounds=["years"], site="centre", harmonize=True
    )
    assert (layout.confounds, layout.head_size, layout.site) == (("tau",), "eTIV", None)
