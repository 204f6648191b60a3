"""Atomic file writes, and CSV tables whose text cells survive spreadsheets and round trips."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from search.config.messages import StudyError

PARTIAL_SUFFIX = ".partial"
PRIVATE_FILE_MODE, PRIVATE_DIRECTORY_MODE = 0o600, 0o700  # the files contain patient data
TEXT_COLUMNS = (
    "task", "features", "method", "evaluation", "outer", "positive", "id", "subject", "label",
    "predicted", "class", "feature", "column", "table", "reason", "baseline", "baseline_features",
    "group", "other_group", "level", "region", "host", "variable", "fingerprint",
    "family", "part", "site", "verdict", "removed_from", "stage", "topic", "text",
    "adjusted_for",
)  # fmt: skip
# A spreadsheet evaluates a matching cell as a formula; plain numbers are exempt. The pattern
# includes leading apostrophes so that escaping with one more is reversible.
FORMULA_PATTERN = r"(?![+-]?[0-9.]+\Z)'*[=+\-@\t\n]"


def write_file(path: Path, content: bytes | str) -> None:
    """Write `content` atomically, readable by its owner only, creating parent directories."""
    partial_path = path.with_name(f".{path.name}{PARTIAL_SUFFIX}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial_path.touch(PRIVATE_FILE_MODE)
        with partial_path.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        partial_path.replace(path)
    except OSError as error:
        if partial_path.exists():
            partial_path.unlink()
        raise StudyError(
            f"Cannot write {path}: {error.strerror}. Fix the cause and run the same command "
            "again; finished work is kept."
        ) from None


def slugify(text: str) -> str:
    """Return `text` as part of a file name, of 1 to 40 characters. Different texts may collide."""
    return re.sub(r"[^A-Za-z0-9]+", "-", text).strip("-")[:40] or "x"


def get_score_columns(classes: Sequence[str]) -> list[str]:
    """Return a column name for each of three or more classes, and otherwise the single `score`."""
    return ["score"] if len(classes) <= 2 else [f"score_{name}" for name in classes]


def get_probability_columns(classes: Sequence[str]) -> list[str]:
    """Return the name of each class's probability column."""
    return [f"probability_{name}" for name in classes]


def format_csv(table: pd.DataFrame) -> str:
    """Return `table` as CSV text, with formula-like cells escaped by an apostrophe."""
    table = _replace_in_text(table, "\r\n?", "\n")  # pandas would not quote a lone "\r"
    table = _replace_in_text(table, f"^(?={FORMULA_PATTERN})", "'")
    return table.to_csv(index=False, lineterminator="\n")


def write_table(path: Path, table: pd.DataFrame) -> None:
    """Write `table` atomically, as `format_csv` formats it."""
    write_file(path, format_csv(table))


def read_table(path: Path) -> pd.DataFrame:
    """Return the table that `write_table` wrote, with `TEXT_COLUMNS` as strings."""
    try:
        table = pd.read_csv(
            path,
            dtype=dict.fromkeys(TEXT_COLUMNS, "str"),
            keep_default_na=False,
            na_values=[""],
            low_memory=False,
        )
    except OSError, ValueError:
        message = f"{path} is missing or damaged. Run its study again to repair it."
        raise StudyError(message) from None
    return _replace_in_text(table, f"^'(?={FORMULA_PATTERN})", "")


def _replace_in_text(table: pd.DataFrame, pattern: str, replacement: str) -> pd.DataFrame:
    def find_replacements(values: pd.Index | pd.Series) -> dict[str, str]:
        texts = [value for value in values.unique() if isinstance(value, str)]
        replaced = pd.Series(texts, dtype=object).str.replace(pattern, replacement, regex=True)
        return {old: new for old, new in zip(texts, replaced, strict=True) if old != new}

    table = table.copy(deep=False)
    for column in table.select_dtypes(exclude=["number", "bool"]):
        if replacements := find_replacements(table[column]):
            table[column] = table[column].replace(replacements)
    return table.rename(columns=find_replacements(table.columns))
