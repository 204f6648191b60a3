import pandas as pd
from hypothesis import given
from hypothesis import strategies as st

from search.storage.files import format_csv, read_table, write_table


def test_formulas_are_escaped_and_numbers_are_not():
    table = pd.DataFrame({"id": ["=1+1", "@x", "-1", "007", "a\r=b"], "-a": [-1.5] * 5})
    assert format_csv(table) == (
        "id,'-a\n'=1+1,-1.5\n'@x,-1.5\n-1,-1.5\n007,-1.5\n\"a\n=b\",-1.5\n"
    )


@given(st.lists(st.text("'=+-@\t\n,\" 01NAé", min_size=1), min_size=1), st.floats(allow_nan=False))
def test_text_and_numbers_round_trip_exactly(tmp_path_factory, names, number):
    path = tmp_path_factory.mktemp("tables") / "table.csv"
    write_table(path, pd.DataFrame({"id": names, "score": number}))
    assert read_table(path).to_dict("list") == {"id": names, "score": [number] * len(names)}
