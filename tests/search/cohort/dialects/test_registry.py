"""A new dialect needs only a subclass of `Dialect` and an entry in the registry."""

from dataclasses import replace

from search.cohort import sources
from search.cohort.dialects import DIALECTS
from search.cohort.dialects.base import Dialect


class PrefixedDialect(Dialect):
    """Tables in which every header starts with `lab:`, and the first row is a calibration."""

    def reshape(self, raw, name, required_columns):
        if not all(header.startswith("lab:") for header in raw.headers):
            return raw
        return replace(raw, format="lab", headers=[header[4:] for header in raw.headers])

    def prepare_source(self, source, log):
        if source.format != "lab":
            return source
        ids = source.table.read_raw_text("id")
        log.exclude_rows(source.name, ids[:1], "calibration")
        return source.take(ids != ids[0])


def test_registered_dialect_applies_only_to_its_tables(
    subject_table, load_tables, get_row_reasons, monkeypatch
):
    monkeypatch.setattr(sources, "DIALECTS", (PrefixedDialect(), *DIALECTS))
    cohort = load_tables(subject_table.add_prefix("lab:"))
    assert list(cohort.sources["format"]) == ["lab"]
    assert get_row_reasons(cohort) == {"0001": "calibration"}
    assert len(load_tables(subject_table).ids) == 40


def test_reshape_applies_to_prediction_frames_and_rows_are_kept(subject_table, monkeypatch):
    monkeypatch.setattr(sources, "DIALECTS", (PrefixedDialect(), *DIALECTS))
    table = sources.decode_frame(subject_table.add_prefix("lab:"), ())
    assert list(table.read_numbers("size")) == list(subject_table["size"])
