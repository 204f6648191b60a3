import pandas as pd
import pytest

from search.cohort import load_new_subjects, resolve_tasks
from search.config.messages import StudyError

ABIDE = ["abide1/aseg_table.tsv", "abide1/?h.aparc_table_thickness.tsv", "abide1/Pheno*.csv"]
VOICE = "parkinsons-voice/parkinsons.data"


@pytest.mark.parametrize(
    ("tables", "options", "positive", "sizes", "n_subjects", "n_features"),
    [
        (["csf-ad/ad_data.csv"], {"label": "Class"}, None, [242, 91], 333, 130),
        (["darwin/darwin.csv"], {"label": "class"}, "P", [85, 89], 174, 450),
        (ABIDE, {"label": "DX_GROUP", "id": "FILE_ID"}, "1", [530, 505], 1035, 109),
        (ABIDE, {"label": "DX_GROUP"}, "1", [530, 505], 1035, 109),
        ([VOICE], {"label": "status", "subject": "name=(.*)_[^_]+"}, None, [48, 147], 32, 22),
        (["aomic/*.tsv"], {"label": "sex", "head_size": True}, "F", [96, 129], 225, 68),
        (["enigma/*.csv"], {"label": "Dx"}, None, [10, 10], 20, 84),
    ],
)
def test_unmodified_files_load(
    tables, options, positive, sizes, n_subjects, n_features, real_data_directory, load_tables
):
    cohort = load_tables(*(real_data_directory / table for table in tables), **options)
    (task,) = resolve_tasks(cohort, None, positive)
    assert [cohort.classes[name].sum() for name in task.classes] == sizes
    assert len(set(cohort.subjects)) == n_subjects
    assert len(set(cohort.groups)) >= n_subjects - 3  # DARWIN and ABIDE hold a few near duplicates
    assert task.site_name is None
    assert [len(columns) for columns in cohort.feature_sets.values()] == [n_features]


def test_abide_join_matches_pandas(real_data_directory, load_tables):
    cohort = load_tables(
        *(real_data_directory / table for table in ABIDE), label="DX_GROUP", id="FILE_ID"
    )
    aseg = pd.read_csv(real_data_directory / ABIDE[0], sep="\t", index_col=0).loc[cohort.ids]
    assert list(cohort.table["Left-Thalamus"]) == list(aseg["Left-Thalamus-Proper"])
    assert len(cohort.excluded_rows) == 77
    assert aseg["IntraCranialVol"].idxmin() in set(cohort.flagged_rows["id"])
    assert cohort.flagged_rows["id"].nunique() < 30


def test_repeated_voice_recordings_require_a_subject_column(real_data_directory, load_tables):
    with pytest.raises(StudyError, match=r"32 (people|subjects)"):
        load_tables(real_data_directory / VOICE, label="status")


def test_subject_directory_matches_its_aggregated_table(real_data_directory, load_tables):
    trained = load_tables(real_data_directory / "aomic/*.tsv", label="sex")
    columns = trained.feature_sets["thickness"]
    new = load_new_subjects(trained.data, [real_data_directory / "aomic/freesurfer"], columns, [])
    assert list(new.subjects) == ["sub-0001"]
    assert new.table.iloc[0].equals(trained.table[list(columns)].iloc[0])
