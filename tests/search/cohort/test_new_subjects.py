import numpy as np
import pandas as pd
import pytest

from search.cohort import read_frame_columns
from search.cohort.new_subjects import find_model_columns, read_model_columns
from search.cohort.sources import decode_frame
from search.config.messages import StudyError

HEADERS = ["Left-Hippocampus", "lh_cuneus_thickness", "eTIV", "Age", "m1", "m2"]
CELLS = [0, -1, -4, -999, np.nan, np.inf, 1e31]


def read_with_full_parsing(frame, columns, categories, head_size, missing):
    joined = decode_frame(frame, missing)
    table = read_model_columns(joined, find_model_columns(joined, columns), categories, [head_size])
    return table.set_axis(frame.index)


def generate_frame(rng):
    frame = pd.DataFrame(rng.integers(1, 90, (4, 6)).astype(float), columns=HEADERS)
    if rng.random() < 0.5:
        frame.iloc[rng.integers(4), rng.integers(6)] = rng.choice(CELLS)
    changes = [
        lambda df: df.iloc[:, ::-1],
        lambda df: df.assign(id=list("abcd")),
        lambda df: df.assign(RID=[1, 2, 3, 4], VISCODE="bl", DX_bl="CN"),
        lambda df: df.assign(m1=df["m1"].astype(rng.choice(["float32", "Float64", "str"]))),
        lambda df: df.assign(m2=[1, 2, 3, 4]),
        lambda df: df.assign(m2=[True, False, True, True]),
        lambda df: df.rename(columns={"Age": " AGE"}),
        lambda df: df.set_index("m2"),
        lambda df: df.set_axis(pd.Index(list("wxyz"))),
        lambda df: pd.concat([df, df[["m1"]]], axis=1),
        lambda df: df.drop(columns="eTIV"),
    ]
    for change in changes:
        frame = change(frame) if rng.random() < 0.12 else frame
    return frame


def test_frame_fast_path_matches_full_parsing():
    rng = np.random.default_rng(0)
    for _ in range(300):
        frame = generate_frame(rng)
        columns = list(rng.permutation(HEADERS)[: rng.integers(1, 7)].tolist())
        arguments = frame, columns, {}, "eTIV", ("-1",) if rng.random() < 0.3 else ()
        try:
            expected = read_with_full_parsing(*arguments)
        except StudyError:
            with pytest.raises(StudyError):
                read_frame_columns(*arguments)
        else:
            pd.testing.assert_frame_equal(
                read_frame_columns(*arguments), expected, check_exact=True
            )


def test_clean_float_frame_is_not_copied():
    frame = pd.DataFrame(np.ones((3, 6)), columns=HEADERS)
    assert np.shares_memory(read_frame_columns(frame, HEADERS, {}, None, ()), frame)
