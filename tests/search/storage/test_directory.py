import numpy as np
import pytest

from search import Study, StudyError
from search.planning.builder import build_plan
from search.storage.directory import UnitStore, claim_directory
from tests.studies import generate_table, make_data_options

UNITS = {
    "a": (np.arange(6.0).reshape(2, 3), np.ones((4, 1), np.float32)),
    "b": (np.full((1, 2), np.nan), np.ones((0, 1), np.float32)),
}


def make_cohort(table, **options):
    return build_plan(Study(data=make_data_options(table, **options))).cohort


@pytest.fixture(scope="module")
def cohort():
    return make_cohort(generate_table())


def test_damaged_trial_file_is_discarded_and_never_misread(tmp_path, cohort):
    with claim_directory(tmp_path, cohort) as store:
        store.add_trial(UNITS, {"host": "here"})
    (path,) = tmp_path.rglob("*.npz")
    content = path.read_bytes()
    flipped = [
        content[:index] + bytes([content[index] ^ 1]) + content[index + 1 :]
        for index in range(0, len(content), 7)
    ]
    for damaged in [content[:index] for index in range(0, len(content), 50)] + flipped + [content]:
        path.write_bytes(damaged)
        stored = UnitStore(path.parent).results
        if stored or damaged == content:
            np.testing.assert_equal(stored, UNITS)


def test_directory_accepts_one_cohort_and_one_run_at_a_time(tmp_path, cohort):
    with (
        claim_directory(tmp_path, cohort),
        pytest.raises(StudyError, match="Another run"),
        claim_directory(tmp_path, cohort),
    ):
        pass
    table = generate_table()
    with claim_directory(tmp_path, make_cohort(table[::-1].assign(extra=1.5 * table["m0"] ** 2))):
        pass
    for other_table, difference in (
        (table[1:], "rows or labels"),
        (table.assign(dx=table["dx"].to_numpy()[::-1]), "rows or labels"),
        (table.assign(m3=table["m3"] + 1e-9), "column m3"),
        (table.assign(extra=table["m0"] ** 2), "column extra"),
    ):
        with (
            pytest.raises(StudyError, match=difference),
            claim_directory(tmp_path, make_cohort(other_table)),
        ):
            pass


def test_directory_with_unrelated_files_is_not_modified(tmp_path, cohort):
    (tmp_path / "study.yaml").write_text("mine")
    with pytest.raises(StudyError, match="holds other files"), claim_directory(tmp_path, cohort):
        pass
    assert [path.name for path in tmp_path.iterdir()] == ["study.yaml"]
