"""Tables from other programs and atlases, with synthetic values."""

import numpy as np
import pytest

from search.cohort import CORTICAL_REGIONS, load_new_subjects, read_frame_columns

SUBCORTICAL = ("Hippocampus", "Amygdala", "Caudate", "Putamen")
COVARIATES = {
    "Age": np.arange(40) % 9 + 60,
    "Sex": ["F", "F", "M", "M"] * 10,
    "SNR": np.sqrt(range(40)),
}


def make_headers(template, names=SUBCORTICAL, sides=("left", "right")):
    return [template.format(side=side, name=name) for side in sides for name in names]


@pytest.mark.parametrize(
    ("headers", "others", "median", "file", "measure"),
    [
        (
            make_headers("{name} {side} volume cm3"),
            [
                *make_headers("{name} {side} volume %"),
                "Hippocampus total volume cm3",
                "Putamen asymmetry",
            ],
            3,
            "report.csv",
            "volume",
        ),
        (
            make_headers(
                "{name}_{side}",
                ("Precentral", "Frontal_Sup", "Heschl", "Supp_Motor_Area", "Rectus"),
                "LR",
            ),
            [],
            5000,
            "aal.csv",
            "volume",
        ),
        (
            make_headers("{side}-{name}", (*SUBCORTICAL, "Thalamus"), ("Left", "Right")),
            ["CSF_tau", "Frontal_Assessment_Battery", "grip_left", "grip_right"],
            900,
            "t.csv",
            "volume",
        ),
        (
            make_headers("{side}{name}", CORTICAL_REGIONS[:6], "lr"),
            [],
            2.5,
            "ROI_aparc_DK40.csv",
            "thickness",
        ),
        (
            make_headers("{side}{name}", ("Hip", "Amy", "Ent", "AIns"), "lr"),
            [],
            3,
            "ROI_Vgm.csv",
            "volume",
        ),
        (
            make_headers("ctx-{side}-{name}", CORTICAL_REGIONS[:6], ("lh", "rh")),
            [],
            6000,
            "t.csv",
            "volume",
        ),
        (
            make_headers("7Networks_{side}_Vis_{name}", "123", ("LH", "RH")),
            [],
            2.5,
            "t.csv",
            "thickness",
        ),
        (
            make_headers("{side}_{name}", ("CA1", "subiculum", "Basal-nucleus")),
            ["left_Whole_hippocampus"],
            400,
            "t.csv",
            "volume",
        ),
        (["CA1-body", "CA3-head", "subiculum-body", "fimbria"], [], 90, "lh_volumes.csv", "volume"),
        (make_headers("{side}_{name}", CORTICAL_REGIONS, "LR"), [], 2.5, "t.csv", "thickness"),
        ([f"ROI_{number}" for number in range(20)], [], 900, "t.csv", "volume"),
        (make_headers("{side}_{name}_SUVR"), [], 1.2, "t.csv", None),
        (make_headers("{name}.{side}", sides="LR"), [], 0.4, "t.csv", None),
        (
            ["original_glcm_Id", "wavelet-LLH_firstorder_Mean", "original_shape_Sphericity"],
            ["diagnostics_Mask-original_VoxelNum"],
            5,
            "t.csv",
            None,
        ),
    ],
)
def test_only_imaging_columns_are_features(
    headers, others, median, file, measure, make_noise_table, load_tables, save_table
):
    table = make_noise_table(40, [*others, *headers])
    table.iloc[:, 2:] *= median / 10
    cohort = load_tables(save_table(table.assign(**COVARIATES), file))
    assert list(cohort.feature_sets.values()) == [tuple(headers)]
    assert [region.measure for region in cohort.regions.values()] == [measure] * len(
        headers
    ) * bool(measure)
    assert "Age" in next(
        iter(load_tables(table.assign(**COVARIATES), include="age").feature_sets.values())
    )


@pytest.mark.parametrize(
    "headers",
    [
        make_headers("{side}_{name}", ("knee", "hand", "ankle")),
        ["temporal_mean", "Cortisol", *"abcdef"],
        ["CSF_Abeta42", "CSF_tau", "CSF_ptau", "CSF_NfL", "plasma_NfL", "plasma_GFAP"],
        ["frontal_alpha", "frontal_theta", "temporal_alpha", "parietal_theta", "entropy"],
        ["Hippocampus", "Entorhinal", "Fusiform", "Ventricles", "MidTemp", "abeta", "tau"],
    ],
)
def test_other_columns_are_not_classified_as_regions(headers, make_noise_table, load_tables):
    assert load_tables(make_noise_table(40, headers).assign(**COVARIATES)).feature_sets == {
        "all": (*headers, *COVARIATES)
    }


@pytest.mark.parametrize(
    "name", ["total intracranial", "Intracranial Cavity (IC) volume cm3", "sTIV"]
)
def test_head_size_under_other_names(name, make_noise_table, load_tables):
    assert (
        load_tables(
            make_noise_table(40, [*make_headers("{side} {name}"), name]), head_size=True
        ).head_size
        == name
    )


@pytest.mark.parametrize("prefixes", [("lh", "rh"), ("Vgm", "Vwm")])
def test_one_file_per_hemisphere_or_tissue(prefixes, make_noise_table, load_tables, save_table):
    fields = ["CA1-body", "CA3-head", "subiculum-body", "fimbria"]
    tables = [make_noise_table(40, fields, seed) for seed in (0, 1)]
    paths = [
        save_table(table, f"volumes.{prefix}.csv")
        for table, prefix in zip(tables, prefixes, strict=True)
    ]
    cohort = load_tables(*paths)
    for table, prefix in zip(tables, prefixes, strict=True):
        np.testing.assert_array_equal(
            cohort.table[[f"{prefix}_{f}" for f in fields]], table[fields]
        )
    new = load_new_subjects(cohort.data, paths[::-1], list(cohort.table), {})
    np.testing.assert_array_equal(new.table, cohort.table)


def test_model_columns_are_read_from_the_training_table(make_noise_table, load_tables):
    table = make_noise_table(40, [*make_headers("{side}-{name} VOLUME"), "Brain-Stem_Volume_mm3"])
    table.iloc[3, -1] = 0
    cohort = load_tables(table)
    assert cohort.feature_sets["volumes"][-1] == "Brain-Stem"
    decoded = read_frame_columns(table, cohort.feature_sets["volumes"], {}, None, ())
    np.testing.assert_array_equal(decoded, cohort.table)
    assert np.isnan(decoded["Brain-Stem"][3])
    # A model from an earlier release stores the original header, and reads 0 as a value.
    assert read_frame_columns(table, table.columns[-1:], {}, None, ()).iloc[3, 0] == 0


UNFAMILIAR = ["ACR", "ALIC", "CGC", "CST", "EC", "FXST", "IFO", "PCR", "PTR", "RLIC", "SFO", "UNC"]
FAMILIAR = make_headers("{side} {name}", (*SUBCORTICAL, "Thalamus"))


@pytest.mark.parametrize(
    ("headers", "totals"),
    [
        (
            [*FAMILIAR, *make_headers("Mean thickness of {name} ({side})", CORTICAL_REGIONS[:4])],
            ["Mean thickness (left)", "Mean cortical thickness"],
        ),
        (
            make_headers("{side}{name}", ("HIPPO", "LATVENT", "CAC", "CACM", "FUS", "FUSM"), "LR"),
            ["HIPPOVOL"],
        ),
        (
            ["T1_Intensity_Mean", "T1_Morphologic_Size", "T1_NGTDM_Busyness", "T1_NGTDM_Contrast"],
            [],
        ),
        ([*FAMILIAR[:5], *UNFAMILIAR[:2], *FAMILIAR[5:]], []),
        ([*UNFAMILIAR[:2], *FAMILIAR, *UNFAMILIAR[2:4]], []),
        ([*FAMILIAR, *UNFAMILIAR], ["TotalGrayVol"]),
    ],
)
def test_block_of_measurements_is_used_whole(headers, totals, make_noise_table, load_tables):
    table = make_noise_table(40, [*totals, *headers]).assign(recall=np.arange(40) % 17)
    (features,) = load_tables(table.assign(**COVARIATES)).feature_sets.values()
    assert len(features) == len(headers)
    assert {*totals, "recall", *COVARIATES}.isdisjoint(features)


def test_adjacent_measurement_of_another_scale_is_not_a_region(make_noise_table, load_tables):
    table = make_noise_table(40, [*FAMILIAR, "glucose"])
    table[FAMILIAR] *= 300
    assert len(load_tables(table).feature_sets["volumes"]) == len(FAMILIAR)


def test_unfamiliar_table_is_used_unless_it_has_the_label(make_noise_table, load_tables):
    regions, tracts = make_noise_table(40, FAMILIAR), make_noise_table(40, UNFAMILIAR, 1)
    cohort = load_tables(regions, tracts.drop(columns="group"))
    assert cohort.feature_sets["measures"][len(FAMILIAR) :] == tuple(UNFAMILIAR)
    assert list(load_tables(regions.drop(columns="group"), tracts).feature_sets) == ["volumes"]


def test_measure_may_follow_a_parcel_number(make_noise_table, load_tables):
    thickness, area = (
        make_headers("X7Networks_{side}_Med_{name}" + measure, "123", ("LH", "RH"))
        for measure in ("thick", "area")
    )
    table = make_noise_table(40, [*thickness, *area])
    assert load_tables(table).feature_sets == {"thickness": tuple(thickness)}
    assert load_tables(table, features="area").feature_sets == {"area": tuple(area)}
