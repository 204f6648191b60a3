"""Tables in ADNI's layouts, with synthetic values."""

import numpy as np
import pandas as pd
import pytest

from search.cohort.dialects.adni_decoding import recognize_region_code
from search.cohort.new_subjects import read_frame_columns
from search.config.messages import StudyError

STAGES = {1: "111", 2: "222", 3: "223", 4: "333", 10001: "221"}
VISITS = ("bl", "m12", "m36")


@pytest.fixture
def adnimerge():
    rows = [
        {
            "RID": rid, "PTID": f"0{rid % 2 + 11}_S_{rid:04d}", "VISCODE": visit, "AGE": 70,
            "COLPROT": "ADNI1" if rid < 3 else "ADNI2", "Years_bl": years, "DX_bl": "LMCI",
            "DX": ("CN", "MCI", "Dementia")[int(stage) - 1], "MMSE": 29 - years * rid % 7,
            "ABETA": ">1700" if rid == 1 else 900 + rid, "marker": -1 if rid in (1, 3) else rid,
            "Hippocampus": 7000 + rid + years, "Entorhinal": 3000 - rid, "ICV": 1.4e6,
            "EXAMDATE": f"201{years}-02-01",
        }
        for rid, stages in STAGES.items()
        for visit, years, stage in zip(VISITS, (0, 1, 3), stages, strict=True)
    ]  # fmt: skip
    return pd.DataFrame(rows)


@pytest.fixture
def scans(adnimerge):
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "RID": adnimerge["RID"],
            "VISCODE": "v02",
            "VISCODE2": adnimerge["VISCODE"].replace("bl", "scmri"),
            "EXAMDATE": "2010-01-15",
            "IMAGEUID": range(100, 115),
            "RUNDATE": "2015-01-01",
            "OVERALLQC": "Pass",
            "TEMPQC": "Pass",
            "ST10CV": rng.normal(1.5e6, 1e5, 15).round(),
            "ST29SV": rng.normal(3500, 300, 15).round(),
            "ST24TA": rng.normal(3.3, 0.2, 15).round(3),
            "ST24TS": rng.normal(0.7, 0.1, 15).round(3),
            "ST154SV": rng.normal(6e5, 1e4, 15).round(),
        }
    )


def test_scans_are_matched_with_their_visits(adnimerge, scans, load_tables):
    scans.loc[3, "ST24TA"] = -4
    cohort = load_tables(scans[::-1], adnimerge, label="DX", head_size=True)
    assert list(cohort.ids) == ["1_bl", "10001_bl", "2_bl", "3_bl", "4_bl"]
    assert cohort.feature_sets == {"both": ("Left-Hippocampus", "lh_entorhinal_thickness")}
    assert list(cohort.table["eTIV"]) == list(scans["ST10CV"][[0, 12, 3, 6, 9]])
    assert np.isnan(cohort.table["lh_entorhinal_thickness"][2])
    all_visits = load_tables(adnimerge, scans, label="DX", visits="all", id="RID")
    assert (len(all_visits.ids), len(set(all_visits.subjects))) == (15, 5)
    assert list(all_visits.table["AGE"][:3]) == [70, 71, 73]


@pytest.mark.parametrize(
    ("change", "is_selected"),
    [
        ({"OVERALLQC": "Partial", "RUNDATE": "2020-01-01"}, False),
        ({"TEMPQC": "Fail", "RUNDATE": "2020-01-01"}, False),
        ({"RUNDATE": "2020-01-01", "IMAGEUID": 1}, True),
        ({"IMAGEUID": 999}, True),
        ({"IMAGEUID": 999, "VISCODE2": "f"}, False),
    ],
)
def test_best_scan_of_each_visit_is_selected(change, is_selected, adnimerge, scans, load_tables):
    cohort = load_tables(
        adnimerge, pd.concat([scans, scans[:1].assign(ST29SV=1234, **change)]), label="DX"
    )
    assert len(cohort.ids) == 5
    assert (cohort.table["Left-Hippocampus"][0] == 1234) == is_selected


def test_quality_ratings(adnimerge, scans, load_tables, get_row_reasons):
    scans.loc[[0, 3, 6], "OVERALLQC"] = ["Fail", "", "Partial"]
    cohort = load_tables(adnimerge, scans, label="DX")
    assert get_row_reasons(cohort)["1_bl"] == "quality rating: fail"
    assert list(cohort.subjects) == ["10001", "2", "3", "4"]
    assert "3_bl" in set(cohort.flagged_rows["id"])
    assert list(load_tables(adnimerge, scans, label="DX", quality="pass").subjects) == [
        "10001",
        "4",
    ]


@pytest.mark.parametrize(
    ("column", "codes"),
    [("DIAGNOSIS", (1, 2, 3)), ("DXCURREN", (1, 2, 3)), ("DXCHANGE", (7, 4, 5)),
     ("DIAGNOSIS", ("CN", "MCI", "Dementia"))],
)  # fmt: skip
def test_conversion_from_dxsum_as_from_adnimerge(column, codes, adnimerge, scans, load_tables):
    stage = adnimerge["DX"].map(dict(zip(("CN", "MCI", "Dementia"), codes, strict=True)))
    dxsum = pd.DataFrame({"RID": adnimerge["RID"], "VISCODE2": adnimerge["VISCODE"], column: stage})
    dxsum = pd.concat([dxsum, dxsum[::3].assign(VISCODE2="sc")])
    for table, label in ((dxsum, column), (adnimerge, "DX")):
        cohort = load_tables(table, scans[::3], label=label, follow_up=True)
        assert list(cohort.labels) == ["CN", "sMCI", "cMCI", "AD"]
    other = load_tables(dxsum.assign(DXDDUE=2), scans, label=column, follow_up=True)
    assert list(other.labels) == ["CN", "sMCI"]


def test_adnimerge_alone(adnimerge, load_tables):
    cohort = load_tables(adnimerge, label="DX", include=["ABETA", "marker"], site="SITE")
    assert cohort.feature_sets["volumes"] == ("Hippocampus", "Entorhinal", "ABETA", "marker")
    assert cohort.table["ABETA"][0] == 1700
    np.testing.assert_array_equal(cohort.table["marker"], [np.nan, 10001, 2, -1, 4])
    assert set(cohort.table["SITE"]) == {"011", "012"}


def test_adni_codes_are_not_applied_to_other_data(subject_table, load_tables):
    table = subject_table.rename(columns={"id": "RID"}).assign(VISCODE="bl", tilt=[-4, -1] * 20)
    assert set(load_tables(table).table["tilt"]) == {-4, -1}


def test_tadpole_uses_the_cross_sectional_block(
    adnimerge, scans, load_tables, save_table, get_row_reasons
):
    block = scans[["OVERALLQC", "ST29SV", "ST24TA"]].astype(str)
    block.loc[3] = " "
    tadpole = adnimerge.join(block.add_suffix("_UCSFFSX_11_02_15_UCSFFSX51_08_01_16")).join(
        (scans[["ST29SV"]] + 5).add_suffix("_UCSFFSL_02_01_16_UCSFFSL51ALL_08_01_16")
    )
    cohort = load_tables(save_table(tadpole), label="DX", follow_up=True)
    assert cohort.feature_sets == {"both": ("Left-Hippocampus", "lh_entorhinal_thickness")}
    assert list(cohort.table["Left-Hippocampus"]) == list(scans["ST29SV"][[0, 6, 9]])
    assert get_row_reasons(cohort)["2_bl"] == "no measures"


def test_longitudinal_scans_require_opt_in_with_follow_up(
    adnimerge, scans, load_tables, save_table
):
    path = save_table(scans, "UCSFFSL_23Dec2025.csv")
    with pytest.raises(StudyError, match="leak the future"):
        load_tables(adnimerge, path, label="DX", follow_up=True)
    assert (
        len(load_tables(adnimerge, path, label="DX", follow_up={"longitudinal_scans": True}).ids)
        == 4
    )


def test_codes_agree_with_adnis_dictionary(real_data_directory):
    abbreviations = {
        "Inf-Lat-Vent": "InferiorLateralVentricle",
        "White-Matter": "WM",
        "3rd": "Third",
        "4th": "Fourth",
        "5th": "Fifth",
        "CC_": "CorpusCallosum",
    }
    n_regions = 0
    for code, text in pd.read_csv(real_data_directory / "adni_st_codes.tsv", sep="\t").to_numpy()[
        :, :2
    ]:
        if region := (recognize_region_code(code) or (code, None))[1]:
            name = (region.side or "") + region.name
            for abbreviation, expansion in abbreviations.items():
                name = name.replace(abbreviation, expansion)
            assert name.replace("-", "").replace("_", "").lower() == text.split()[-1].lower()
            assert ("Thickness Average" in text) == (region.measure == "thickness")
            n_regions += 1
    assert n_regions == 3 * 68 + 45


def test_constant_diagnosis_raises_with_follow_up(adnimerge, load_tables):
    with pytest.raises(StudyError, match="No subject's 'DX_bl' changes"):
        load_tables(adnimerge, label="DX_bl", follow_up=True)


def test_ad_is_an_alias_of_dementia_in_filters_and_classes(adnimerge, load_tables):
    assert set(load_tables(adnimerge, label="DX", where={"DX": ["CN", "AD"]}).labels) == {
        "CN",
        "Dementia",
    }
    assert (
        load_tables(adnimerge, label="DX", classes={"ill": ["MCI", "AD"]}).classes["ill"].sum() == 4
    )


def test_where_can_select_a_later_visit(adnimerge, load_tables):
    cohort = load_tables(adnimerge, label="DX", where={"VISCODE": "m36"})
    assert list(cohort.labels) == ["CN", "CN", "MCI", "Dementia", "Dementia"]


@pytest.mark.parametrize("rid", ["10,001", "10.001", "10 001"])
def test_a_thousands_separator_in_the_rid(rid, adnimerge, scans, load_tables):
    scans["RID"] = scans["RID"].astype(str).replace("10001", rid)
    assert "10001_bl" in load_tables(adnimerge, scans, label="DX").ids


@pytest.mark.parametrize(("start", "later"), [("sc", "y1"), ("4_sc", "4_m12")])
def test_phase_relative_visit_requires_enrollment_in_that_phase(
    start, later, adnimerge, scans, load_tables
):
    scans = scans.assign(PHASE="ADNI2")
    scans.loc[[1, 4], ["PHASE", "VISCODE", "VISCODE2"]] = ["later", later, ""]
    scans.loc[3, ["PHASE", "VISCODE"]] = ["later", start]
    ids = load_tables(adnimerge, scans, label="DX", visits="all").ids
    assert "2_m12" in ids
    assert "1_m12" not in ids


def test_tadpole_dxchange_is_decoded(adnimerge, load_tables):
    tadpole = adnimerge.assign(DXCHANGE=[1, 1, 1, 2, 2, 2, 2, 2, 5, 3, 3, 3, 2, 2, 7])
    tadpole["ST29SV_UCSFFSX_11_02_15_UCSFFSX51_08_01_16"] = adnimerge["Hippocampus"]
    labels = load_tables(tadpole, label="DXCHANGE", follow_up=True).labels
    assert list(labels) == ["CN", "sMCI", "cMCI", "AD"]


def test_prediction_frame_is_decoded_as_in_training(adnimerge, scans, load_tables):
    scans.loc[3, "ST29SV"] = -4
    names = ["AGE", "ABETA", "Left-Hippocampus"]
    trained = load_tables(
        adnimerge, scans, label="DX", visits="all", features={"some": names}
    ).table[names]

    decoded = read_frame_columns(adnimerge, names[:2], (), None, ())
    decoded[names[2]] = read_frame_columns(scans, names[2:], (), None, ())
    order = adnimerge["RID"].astype(str).sort_values(kind="stable").index
    np.testing.assert_array_equal(decoded.loc[order, names], trained)


@pytest.fixture
def dxsum(adnimerge):
    stage = adnimerge["DX"].map({"CN": 1, "MCI": 2, "Dementia": 3})
    return adnimerge[["RID", "PTID", "VISCODE"]].assign(PHASE="ADNI2", DIAGNOSIS=stage)


def test_scan_table_keeps_the_standard_region_name(dxsum, scans, load_tables, get_column_reasons):
    other = dxsum[["RID", "VISCODE"]].assign(
        LEFT_HIPPO=np.linspace(2, 4, 15), EXAMDATE="2011-01-01"
    )
    for tables in ((dxsum, other, scans), (scans, other, dxsum)):
        cohort = load_tables(*tables, label="DIAGNOSIS", include="LEFT_HIPPO")
        assert cohort.table["Left-Hippocampus"][0] == scans["ST29SV"][0]
        assert cohort.table["LEFT_HIPPO"][0] == 2
        assert sum(name.startswith("EXAMDATE") for name in get_column_reasons(cohort)) == 2


@pytest.mark.parametrize(
    "cause",
    [{"DXDDUE": 2}, {"DXDDUE": "Dementia due to other etiology"}, {"DXDDUE": -4, "DXOTHDEM": 1},
     {"DXOTHDEM": "Yes"}],
)  # fmt: skip
def test_dementia_of_another_cause_is_excluded(cause, dxsum, scans, load_tables, get_row_reasons):
    cohort = load_tables(dxsum.assign(**cause), scans, label="DIAGNOSIS")
    assert get_row_reasons(cohort)["4_bl"] == "dementia of another cause"


@pytest.mark.parametrize(
    ("birth", "age"),
    [({"PTDOBYY": 1940}, 69.54), ({"PTDOB": "01/1940"}, 70.0), ({"entry_age": 66}, 66)],
)
def test_demographics_apply_to_every_visit_and_supply_the_age(
    birth, age, dxsum, scans, load_tables
):
    demographics = dxsum[::3][["RID"]].assign(VISCODE2="sc", PTGENDER=1, **birth)
    repeated = [demographics, demographics[:1].assign(VISCODE2="m72")]
    scans.loc[1:, "EXAMDATE"] = "2012-06-01"
    options = {"visits": "all", "site": "SITE", "confounds": "AGE"}
    cohort = load_tables(dxsum, scans, pd.concat(repeated), label="DIAGNOSIS", **options)
    assert (len(cohort.ids), cohort.table["SITE"][0]) == (15, "012")
    assert cohort.table["AGE"][0] == pytest.approx(age, abs=0.01)
    assert not any("gives no feature" in notice for notice in cohort.notices)


def test_where_selects_among_the_scans_of_a_visit(dxsum, scans, load_tables):
    scans = pd.concat([scans.assign(FLDSTRENG=1.5), scans[:1].assign(FLDSTRENG=3, IMAGEUID=999)])
    assert len(load_tables(dxsum, scans, label="DIAGNOSIS", where={"FLDSTRENG": 1.5}).ids) == 5
    notices = load_tables(dxsum, scans, label="DIAGNOSIS").notices
    assert any("4 scans at 1.5, 1 scan at 3" in notice for notice in notices)


def test_my_table_export_is_detected_from_its_values(dxsum, scans, load_tables, get_row_reasons):
    export = pd.DataFrame({"subject_id": dxsum["PTID"], "visit": ["4_bl", "4_m12", "4_m36"] * 5})
    labels = export.assign(DIAGNOSIS=dxsum["DIAGNOSIS"])
    assert len(load_tables(labels, scans, label="DIAGNOSIS", visits="all").ids) == 15
    scans.loc[3, "OVERALLQC"] = "Fail"
    scans.loc[0, "OVERALLQC"] = ""
    screening = export.replace("4_bl", "4_sc").join(scans[["OVERALLQC", "ST29SV", "ST24TA"]])
    cohort = load_tables(pd.concat([labels[::3], screening[::3]]), label="DIAGNOSIS")
    assert list(cohort.labels) == ["CN", "MCI", "MCI", "Dementia"]
    assert get_row_reasons(cohort)["2_bl"] == "quality rating: fail"
    by_codes = load_tables(labels, scans, label="DIAGNOSIS", where={"DIAGNOSIS": [1, 3]})
    assert list(by_codes.labels) == ["CN", "Dementia"]


def test_adni2_visit_codes(dxsum, scans, load_tables):
    scans = scans.drop(columns="VISCODE2").assign(VISCODE=["v02", "v11", "v31"] * 5)
    scans.loc[0, "VISCODE"] = "v06"  # a subject from an earlier phase
    ids = load_tables(dxsum, scans, label="DIAGNOSIS", visits="all").ids
    assert list(ids) == [f"{rid}_{visit}" for rid in (10001, 2, 3, 4) for visit in VISITS]


@pytest.mark.parametrize(
    "evidence", [{"BASETP2": "m06"}, {"ST10CV": np.repeat(range(14, 19), 3) * 1e5}]
)
def test_longitudinal_scans_are_detected_without_the_file_name(
    evidence, adnimerge, scans, load_tables
):
    with pytest.raises(StudyError, match="leak the future"):
        load_tables(adnimerge, scans.assign(**evidence), label="DX", follow_up=True)
