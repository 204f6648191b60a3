import numpy as np
import pandas as pd
import pytest

from search.cohort import copy_tables, load_cohort
from search.cohort.names.regions import CORTICAL_REGIONS, recognize_region
from search.config.messages import StudyError


@pytest.mark.parametrize(
    ("standard", "spellings"),
    [
        ("Left-Thalamus", ["Left-Thalamus-Proper", "Left.Thalamus.Proper", "Lthal"]),
        ("3rd-Ventricle", ["X3rd.Ventricle", "3RD-VENTRICLE"]),
        ("rh_insula_thickness", ["R_insula_thickavg", "RH_INSULA_THICKNESS"]),
        ("lh_G_and_S_subcentral_area", ["lh_G&S_subcentral_area"]),
        ("eTIV", ["ICV", "IntraCranialVol", "EstimatedTotalIntraCranialVol"]),
    ],
)
def test_region_spellings_have_one_standard_name(standard, spellings):
    assert {recognize_region(spelling) for spelling in spellings} == {recognize_region(standard)}
    assert recognize_region(standard)[0] == standard


@pytest.mark.parametrize(
    "header",
    ["lh_MeanThickness_thickness", "rh_WhiteSurfArea_area", "lhSurfaceHoles", "MaskVol", "eTIV",
     "BrainSegVol-to-eTIV", "LThickness", "lhCortexVol", "ST147SV", "lh.aparc.thickness"],
)  # fmt: skip
def test_totals_are_not_regions(header):
    assert recognize_region(header, in_segmentation=True)[1] is None


@pytest.fixture
def thickness(subject_table):
    values = np.random.default_rng(0).normal(2.5, 0.2, (40, 34)).round(3)
    return pd.DataFrame(
        values, pd.Index(subject_table["id"], name="lh.aparc.thickness"), CORTICAL_REGIONS
    )


@pytest.mark.parametrize("separator", ["\t", ",", ";", " "])
def test_all_table_layouts_are_equivalent(
    separator, thickness, subject_table, load_tables, save_table, assert_same_cohort
):
    standard_layout = thickness.add_prefix("lh_").add_suffix("_thickness")
    expected = load_tables(subject_table, save_table(standard_layout, index=True, sep="\t"))
    assert expected.feature_sets == {"thickness": tuple(standard_layout.columns)}
    for table in (
        standard_layout,
        thickness,
        standard_layout.T.rename_axis(standard_layout.index.name),
    ):
        assert_same_cohort(
            load_tables(subject_table, save_table(table, index=True, sep=separator)), expected
        )


@pytest.fixture
def subjects_directory(subject_table, save_table, tmp_path):
    for name, size, depth in subject_table[["id", "size", "depth"]].to_numpy():
        thalamus = "Left-Thalamus" if int(name) % 2 else "Left-Thalamus-Proper"
        save_table(
            f"# Measure EstimatedTotalIntraCranialVol, eTIV, Estimated, {size * 400}, mm^3\n"
            "# ColHeaders Index SegId NVoxels Volume_mm3 StructName\n"
            f" 1 10 7 {size} {thalamus}\n 2 72 0 {int(name) % 2} 5th-Ventricle\n",
            f"fs/sub-{name}/stats/aseg.stats",
        )
        save_table(
            "# Measure Cortex, MeanThickness, Mean Thickness, 2.5, mm\n"
            f"# ColHeaders StructName SurfArea GrayVol ThickAvg\ncuneus 9 {size / 2} {depth}\n",
            f"fs/sub-{name}/stats/lh.aparc.stats",
        )
    save_table("not a table", "fs/sub-0001/mri/orig.mgz")
    save_table("unfinished", "fs/sub-0099/mri/orig.mgz")
    save_table("template", "fs/fsaverage/surf/lh.white")
    return tmp_path / "fs"


def test_subject_directories(
    subjects_directory, subject_table, load_tables, get_row_reasons, assert_same_cohort, tmp_path
):
    cohort = load_tables(subject_table[["id", "group"]], subjects_directory, head_size=True)
    assert set(cohort.feature_sets["both"]) == {
        "Left-Thalamus",
        "5th-Ventricle",
        "lh_cuneus_volume",
        "lh_cuneus_thickness",
    }
    assert list(cohort.table["Left-Thalamus"]) == list(subject_table["size"])
    assert list(cohort.table["lh_cuneus_thickness"]) == list(subject_table["depth"])
    assert set(cohort.table["5th-Ventricle"]) == {0, 1}
    assert list(get_row_reasons(cohort)) == ["sub-0099"]
    by_pattern = load_tables(
        subject_table[["id", "group"]], subjects_directory / "sub-*", head_size=True
    )
    for number, loaded in enumerate((cohort, by_pattern)):
        assert_same_cohort(
            load_cohort(copy_tables(loaded.data, tmp_path / f"copy{number}")), cohort
        )
    assert not list(tmp_path.glob("copy?/**/*.mgz"))


def test_truncated_stats_file_raises(subjects_directory, subject_table, load_tables):
    path = subjects_directory / "sub-0007/stats/lh.aparc.stats"
    path.write_text(path.read_text()[:-9])
    with pytest.raises(StudyError, match=r"Line 3 of .*sub-0007"):
        load_tables(subject_table, subjects_directory)


def test_capped_bids_age_is_numeric(subject_table, load_tables):
    assert (
        load_tables(subject_table.assign(age=["89+", *range(50, 89)]), include="age").table["age"][
            0
        ]
        == 89
    )


def test_a_transposed_destrieux_table_without_affixes(subject_table, load_tables, save_table):
    parcels = ["G&S_frontomargin", "G_cuneus", "S_calcarine", "Pole_temporal"]
    values = np.random.default_rng(0).normal(2.5, 0.2, (4, 40)).round(3)
    table = pd.DataFrame(
        values, pd.Index(parcels, name="rh.aparc.a2009s.thickness"), subject_table["id"]
    )
    cohort = load_tables(subject_table, save_table(table, index=True, sep="\t"))
    assert list(cohort.table["rh_G_and_S_frontomargin_thickness"]) == list(values[0])
    assert len(cohort.feature_sets["thickness"]) == 4


def test_fastsurfer_files_are_read(
    subjects_directory, subject_table, load_tables, assert_same_cohort, tmp_path
):
    expected = load_tables(subject_table, subjects_directory)
    for path in subjects_directory.glob("*/stats/lh.aparc.stats"):
        path.rename(path.with_name("lh.aparc.DKTatlas.mapped.stats"))
    cohort = load_tables(subject_table, subjects_directory)
    assert_same_cohort(cohort, expected)
    assert_same_cohort(load_cohort(copy_tables(cohort.data, tmp_path / "copy")), expected)


def test_templates_and_duplicate_longitudinal_runs_are_excluded(
    thickness, load_tables, get_row_reasons
):
    templates = [f"B{n}" for n in range(8)]
    scans = [f"MR{7 * n + 100}" for n in range(16)]
    runs = [f"{scan}.long.{templates[index // 2]}" for index, scan in enumerate(scans)]
    table = thickness.set_axis(pd.Index([*scans, *runs, *templates], name=thickness.index.name))
    labels = pd.DataFrame({"subject": templates, "group": ["CN", "AD"] * 4})
    cohort = load_tables(labels, table)
    assert (list(cohort.ids), list(cohort.subjects)) == (scans, list(np.repeat(templates, 2)))
    assert get_row_reasons(cohort)["B0"] == "a longitudinal template, not a scan"
    assert list(load_tables(labels, table[16:]).ids) == runs


@pytest.mark.parametrize("header", ["lh.aparc.thickness", "ID"])
def test_row_numbers_are_rejected_as_ids(header, thickness, subject_table, load_tables):
    table = thickness.set_axis(pd.RangeIndex(40, name=header))
    with pytest.raises(StudyError, match="only numbers the rows from 0"):
        load_tables(subject_table.assign(id=range(1, 41)), table)


def test_segmentation_header_marks_unknown_columns_as_volumes(make_noise_table, load_tables):
    nuclei = ["AV", "CeM", "MDl", "VPL"]
    table = make_noise_table(40, [*nuclei, "Whole_thalamus", "IQ"]).rename(
        columns={"id": "Measure:volume"}
    )
    assert load_tables(table).feature_sets == {"volumes": tuple(nuclei)}
