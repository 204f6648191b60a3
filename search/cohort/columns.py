"""Parse a column's cells as text or numbers, and look up columns by name or pattern."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from fnmatch import translate
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from search.cohort.model import Region
from search.cohort.names.inference import InferredRole
from search.cohort.names.regions import normalize_name, recognize_region
from search.config.messages import StudyError
from search.config.options import suggest_name

TextArray = NDArray[np.object_]  # "" is missing
FloatArray = NDArray[np.float64]
ValueArray = NDArray[Any]  # TextArray or FloatArray
BoolArray = NDArray[np.bool_]
type CellArray = pa.ChunkedArray | FloatArray  # nullable strings, or a typed source's numbers

MISSING_SPELLINGS = frozenset(
    {"", "na", "n/a", "n.a.", "n.a", "nan", "nat", "<na>", "#n/a", "#na", "#null!", "null", "none"}
    | {"missing", "unknown", "not available", ".", "?", "-", "--", "---", "–", "—", "\\n"}
)
# "-" and "none" are categories, not missing values, in a column that also has one of these.
_SIBLING_CATEGORIES = {
    "-": {"+"},
    "none": {"mild", "moderate", "severe", "some", "low", "high", "minor", "major", "partial"},
}
# ADNI's tables use both names for dementia, and booleans have several spellings.
_SYNONYMS = {
    name: names
    for names in (("ad", "dementia"), ("true", "yes", "1"), ("false", "no", "0"))
    for name in names
}
_INVISIBLE = re.compile(r"\x1b\[[\d;]*m|[\x00-\x08\u00ad\u200b\u200e\u200f\u2060\ufeff]")
_PLAIN_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d{1,3})?")
_THOUSANDS_MARKS = {".": "[, '\u2019]", ",": "[. '\u2019]"}  # by decimal mark
_NUMBER_LIKE = re.compile(
    r"['<>≤≥~$€£]?\s?[-+−]?\d([\d.]|[,'\u2019 ](?=\d))*[^\d_]{0,8}|\(\d[\d.,]*\)"
)
_DATE = re.compile(
    r"\d{1,4}([-/. ])(\d\d?|[A-Za-z]{3,9})\1\d{1,4}(?![\d.,])|[A-Za-z]{3,9} \d\d?, \d{4}"
)
N_THREADS = 2  # for work on long columns; more would wait for the interpreter lock
MAX_EXACT_INTEGER = 1e15  # float64 represents every integer below this
_TO_FLOAT = pc.CastOptions(pa.float64())
_INFINITY = re.compile(r"[+-]?inf(inity)?")
_CENSORED_NUMBER = r"^(?:[<>]=?|[≤≥]) ?([-+]?[\d.,]+)$"
_AMBIGUOUS_NUMBER = r"^[+-]?[1-9]\d{0,2}[.,]\d{3}$"  # "1,234" is 1234 or 1.234


def normalize_text(text: str) -> str:
    """Return `text` with whitespace collapsed and invisible characters removed."""
    if not (text.isascii() and text.isprintable()):
        text = unicodedata.normalize("NFC", _INVISIBLE.sub("", text))
    return " ".join(text.split())


def is_number(text: str) -> bool:
    return _PLAIN_NUMBER.fullmatch(text.replace(",", ".")) is not None


def is_number_like(text: str) -> bool:
    """Return whether `text` is a number with an optional affix, such as `<80` or `12 mm`."""
    return is_number(text) or _NUMBER_LIKE.fullmatch(text) is not None


def is_missing(column: ValueArray) -> BoolArray:
    return column == "" if column.dtype == object else np.isnan(column)


def is_date(text: str) -> bool:
    return _DATE.match(text) is not None


def normalize_value(text: str) -> str:
    """Return a key that is equal for all spellings of a value: `AD` and `ad`, `1` and `1.0`."""
    text = unicodedata.normalize("NFKC", normalize_text(text)).replace("−", "-")
    if is_number(text) and (len(text) < 16 or "." in text[:8]):  # a long integer may be an id
        return f"{float(text.replace(',', '.')) + 0.0:.15g}"
    return text.casefold().rstrip(".") or text


def map_distinct(
    function: Callable[[str], Any], values: TextArray, dtype: type = object
) -> NDArray:
    """Return `function` of each element of `values`, calling it once per distinct value."""
    codes, distinct = pd.factorize(values)
    return np.array([function(value) for value in distinct], dtype=dtype)[codes]


def match_values(values: TextArray, requested: Iterable[str]) -> BoolArray:
    """Return a mask of the `values` that are in `requested`, in any spelling."""
    keys = {normalize_value(value) for value in requested}
    keys |= {f"{round_to_float32(float(key)):.15g}" for key in keys if is_number(key)}
    # YAML 1.1 parses an unquoted yes or no as a boolean.
    keys |= {word for boolean, word in (("true", "yes"), ("false", "no")) if boolean in keys}
    return map_distinct(lambda value: normalize_value(value) in keys, values, bool)


def split_scope(entry: str) -> tuple[str, str]:
    """Return the column, or "" for all, and the value of an entry of `missing` or `not_missing`."""
    column, _, value = entry.rpartition("=")
    return (column, value) if column.strip("<> ") and value else ("", entry)


def round_to_float32(number: float) -> float:
    """Return the value that a float32 column holds for `number`. Integers stay exact."""
    return number if number % 1 == 0 or abs(number) > 1e38 else float(np.float32(number))


def resolve_spelling(value: str, present: Collection[str]) -> str:
    """Return the spelling or synonym of `value` that is in `present`, or else `value`."""
    spelling = {normalize_value(label): label for label in present}
    key = normalize_value(value)
    return next((spelling[k] for k in (key, *_SYNONYMS.get(key, ())) if k in spelling), value)


def unify_spelling(values: TextArray, known: Iterable[str] = ()) -> TextArray:
    """Return `values`, each spelled as in `known`, or else in its most frequent spelling."""
    spelling = {normalize_value(value): value for value in known}
    for value, _ in sorted(Counter(values).items(), key=lambda item: (-item[1], item[0])):
        key = normalize_value(value)
        spelling.setdefault(key, key if is_number(key) and not re.match(r"0\d", value) else value)
    return map_distinct(lambda value: spelling[normalize_value(value)], values)


def build_text_column(cells: Iterable[str | None]) -> pa.ChunkedArray:
    return pa.chunked_array([pa.array([cell or None for cell in cells], pa.string())])


def cast_to_text(cells: CellArray) -> pa.ChunkedArray:
    """Return `cells` as strings; a number becomes the shortest one that round-trips."""
    if not isinstance(cells, np.ndarray):
        return cells
    numbers = pa.chunked_array([pa.array(cells, from_pandas=True)])
    # Long integers may be ids, which must not be formatted as 1.2e+11.
    is_integer = (np.abs(cells) < MAX_EXACT_INTEGER) & (cells == np.rint(cells))
    digits = pa.array(np.where(is_integer, cells, 0).astype(np.int64)).cast(pa.string())
    return pc.if_else(is_integer, digits, numbers.cast(pa.string()))


def take_cells(cells: CellArray, rows: NDArray[np.int64]) -> CellArray:
    """Return the cells at the indices `rows`; an index of -1 gives a missing value."""
    if isinstance(cells, np.ndarray):
        values = cells.take(rows).astype(np.float64, copy=False)
        values[rows < 0] = np.nan
        return values
    return cells.take(pa.array(rows, mask=rows < 0))


def parse_text(
    cells: pa.ChunkedArray, codes: Sequence[str] = (), categories: Iterable[str] = ()
) -> TextArray:
    """Return normalized text, with "" for `codes` and for missing spellings not in `categories`."""
    encoded = pc.dictionary_encode(cells.fill_null("").combine_chunks())
    distinct = encoded.dictionary
    if _match_regex(distinct, r"[^ -~]|^ | $|  ").any():
        distinct = pa.array([normalize_text(value) for value in distinct.to_pylist()], pa.string())
    lowercase = pc.utf8_lower(distinct)

    def is_in(words: Iterable[str]) -> BoolArray:
        return np.asarray(pc.is_in(lowercase, pa.array(list(words), pa.string())))

    text = distinct.to_numpy(zero_copy_only=False)
    inferred = (word for word, siblings in _SIBLING_CATEGORIES.items() if is_in(siblings).any())
    text[is_in(MISSING_SPELLINGS.difference(inferred, map(str.lower, categories)))] = ""
    if codes:
        text[match_values(text, codes)] = ""
    return text[encoded.indices.to_numpy()]


def _build_number_pattern(decimal: str) -> str:
    point, group = re.escape(decimal), _THOUSANDS_MARKS[decimal]
    integer = rf"(\d+|[1-9]\d{{0,2}}({group}\d{{3}})+)"
    return rf"^[+-]?(({integer}({point}\d*)?|{point}\d+)(e[+-]?\d+)?|inf|infinity)$"


def _match_regex(cells: pa.Array | pa.ChunkedArray, pattern: str) -> BoolArray:
    return np.asarray(pc.match_substring_regex(cells, pattern, ignore_case=True).fill_null(False))


def infer_decimal_mark(sample: pa.ChunkedArray) -> str | None:
    """Return the decimal mark, "." or ",", with which most cells parse as numbers.

    If only ambiguous cells such as 1,234 have a mark, return it prefixed with "?". If no cell
    has one, return None.
    """
    sample = pc.utf8_trim_whitespace(sample)
    point, comma = (_match_regex(sample, _build_number_pattern(mark)) for mark in ".,")
    n_point, n_comma = (point & ~comma).sum(), (comma & ~point).sum()
    if n_point or n_comma:
        return "." if n_point >= n_comma else ","
    ambiguous = sample.filter(_match_regex(sample, _AMBIGUOUS_NUMBER))
    return None if len(ambiguous) == 0 else "?," if "," in ambiguous[0].as_py() else "?."


class ParsedNumbers(NamedTuple):
    values: FloatArray  # NaN where missing or invalid
    invalid: BoolArray | None = None  # non-numeric text
    ambiguous: BoolArray | None = None  # such as 1,234 when the decimal mark is unknown
    censored: BoolArray | None = None  # such as <200, whose value is the limit


@cache
def _parse_missing_codes(codes: tuple[str, ...]) -> tuple[pa.Array, FloatArray]:
    """Return all lowercase spellings of a missing value, and the numbers among `codes`."""
    keys = [normalize_value(code) for code in codes]
    numbers = [float(code) for code in codes if _PLAIN_NUMBER.fullmatch(code)]
    numbers += [float(key) for key in keys if is_number(key) or _INFINITY.fullmatch(key)]
    numeric = np.unique([*numbers, *map(round_to_float32, numbers)])
    spellings = MISSING_SPELLINGS | {normalize_text(code).lower() for code in codes}
    return pa.array(sorted(spellings)), numeric


def parse_numbers(
    cells: pa.ChunkedArray,
    rows: NDArray[np.int64],
    decimal: str | None,
    explicit: bool = False,
    codes: tuple[str, ...] = (),
) -> ParsedNumbers:
    """Parse the cells at `rows` (-1 is missing). `explicit`: the study file gave `decimal`."""
    # Indexing numbers is faster than indexing strings, so cast first if many rows are needed.
    if 3 * len(rows) > len(cells) and (values := _cast_plain_numbers(cells, decimal)) is not None:
        return ParsedNumbers(np.append(values, np.nan)[rows])
    cells = pc.ascii_lower(pc.utf8_trim_whitespace(take_cells(cells, rows)))
    cells = pc.if_else(pc.is_in(cells, _parse_missing_codes(codes)[0]), None, cells)
    if (values := _cast_plain_numbers(cells, decimal)) is not None:
        return ParsedNumbers(values)
    if pc.all(pc.is_in(cells.drop_null(), pa.array(["true", "false"]))).as_py():
        return ParsedNumbers(pc.equal(cells, "true").cast(pa.float64()).to_numpy())
    return _parse_formatted_numbers(cells, decimal, explicit)


def mask_numeric_codes(values: FloatArray, codes: tuple[str, ...]) -> FloatArray:
    if not codes:
        return values
    return np.where(np.isin(values, _parse_missing_codes(codes)[1]), np.nan, values)


def cast_columns(columns: Sequence[pa.ChunkedArray], decimal: str | None) -> FloatArray | None:
    """Return a matrix, shape (n_columns, n_rows), or None unless all cells are plain numbers."""
    stacked = pa.chunked_array([chunk for cells in columns for chunk in cells.chunks], pa.string())
    values = _cast_plain_numbers(stacked, decimal)
    return None if values is None else values.reshape(len(columns), -1)


def _cast_plain_numbers(cells: pa.ChunkedArray, decimal: str | None) -> FloatArray | None:
    if decimal == ",":
        if pc.any(pc.match_substring(cells, ".")).as_py():
            return None
        cells = pc.replace_substring(cells, ",", ".")
    try:
        if len(cells) > 1000:  # a failing cast is slow, so let it fail early
            pc.cast(cells[:300], options=_TO_FLOAT)
        return pc.cast(cells, options=_TO_FLOAT).to_numpy()
    except pa.ArrowInvalid:
        return None


def _parse_formatted_numbers(
    cells: pa.ChunkedArray, decimal: str | None, explicit: bool
) -> ParsedNumbers:
    cells = pc.replace_substring(pc.utf8_normalize(cells, "NFKC"), "−", "-")
    cells = pc.replace_substring_regex(cells, r"^'|[\x00\x{200b}\x{200e}\x{200f}\x{feff}]", "")
    censored = _match_regex(cells, _CENSORED_NUMBER)
    cells = pc.replace_substring_regex(cells, _CENSORED_NUMBER, r"\1") if censored.any() else cells
    present = cells.is_valid().to_numpy()
    valid = {mark: _match_regex(cells, _build_number_pattern(mark)) for mark in ".,"}
    consistent = [mark for mark in valid if (valid[mark] == present).all()]
    mark = consistent[0] if len(consistent) == 1 and not explicit else decimal or "."
    parsable = pc.if_else(valid[mark], cells, None)
    digits = pc.replace_substring_regex(parsable, _THOUSANDS_MARKS[mark], "")
    values = pc.replace_substring(digits, ",", ".").cast(pa.float64()).to_numpy()
    grouped = _match_regex(cells, _AMBIGUOUS_NUMBER) & (np.abs(values) >= 1000)
    others = np.abs(values[valid[mark] & ~grouped])
    ambiguous = grouped.any() and (
        (decimal is None and len(consistent) == 2)
        # A single 2,451 among values like 2.45 is either a typo or an outlier.
        or (len(others) > grouped.sum() and np.abs(values[grouped]).min() > 50 * others.max())
    )
    grouped &= bool(ambiguous) and not explicit
    return ParsedNumbers(values, present & ~valid[mark], grouped, censored)


class Column(NamedTuple):
    table_name: str
    header: str  # as written in the file
    cells: CellArray
    region: Region | None = None
    inferred_role: InferredRole | None = None
    is_imaging: bool = False  # a region or another image-derived feature
    zero_is_missing: bool = False  # FreeSurfer writes 0 for a region that it did not find
    decimal: str | None = "."
    decimal_is_explicit: bool = False
    value_labels: Mapping[float | str, str] | None = None  # by code, from SPSS, Stata or R

    @property
    def is_numeric(self) -> bool:
        return isinstance(self.cells, np.ndarray)

    def add_value_labels(self, values: tuple[str, ...]) -> tuple[str, ...]:
        """Return `values` with the value label of each code, and the code of each value label."""
        if not (self.value_labels and values):
            return values
        pairs = np.array([(str(code), text) for code, text in self.value_labels.items()], object)
        is_listed = match_values(pairs.ravel(), values).reshape(-1, 2).any(axis=1)
        return (*values, *pairs[is_listed].ravel())


class ColumnIndex:
    """Look up columns by name, ignoring case and differences in the spelling of regions."""

    def __init__(self, columns: Mapping[str, tuple[Column, ...]]) -> None:
        self._columns = columns
        self._scopes: dict[int, tuple[tuple[str, ...], dict[str, tuple[str, ...]]]] = {}

    def select_entries(self, entries: tuple[str, ...], column: Column) -> tuple[str, ...]:
        """Return the values of the `missing` or `not_missing` `entries` that apply to `column`."""
        if not entries:
            return ()
        if id(entries) not in self._scopes:  # hashing would take O(len(entries)) per call
            by_header: dict[str, tuple[str, ...]] = defaultdict(tuple)
            for scope, value in map(split_scope, entries):
                names = self.match_columns(scope) if scope else []
                headers = {other.header for name in names for other in self._columns[name]}
                for header in headers if scope else [""]:
                    by_header[header] += (value,)
            self._scopes[id(entries)] = entries, by_header  # the reference keeps the id unique
        by_header = self._scopes[id(entries)][1]
        return column.add_value_labels(by_header.get("", ()) + by_header.get(column.header, ()))

    @cached_property
    def _spellings(self) -> list[tuple[str, str]]:
        return [
            (spelling, name)
            for name, duplicates in self._columns.items()
            for spelling in {name, *(column.header for column in duplicates)}
        ]

    @cached_property
    def _by_normalized(self) -> dict[str, set[str]]:
        names = defaultdict(set)
        for spelling, name in self._spellings:
            names[normalize_name(spelling)].add(name)
        return names

    @cached_property
    def inferred_roles(self) -> dict[str, InferredRole]:
        roles = ((name, columns[0].inferred_role) for name, columns in self._columns.items())
        return {name: role for name, role in roles if role}

    @cached_property
    def leading_columns(self) -> set[str]:
        first: dict[str, str] = {}
        for name, duplicates in self._columns.items():
            first.setdefault(duplicates[0].table_name, name)
        return set(first.values())

    def find_column(self, requested: str) -> str | None:
        """Return the name of the one column that matches `requested`, or None."""
        if requested in self._columns:
            return requested
        names = self._by_normalized.get(normalize_name(requested))
        names = names or self._by_normalized.get(normalize_name(recognize_region(requested)[0]))
        if names and len(names) > 1:
            names = {name for name in names if name.casefold() == requested.casefold()}
        return next(iter(names)) if names and len(names) == 1 else None

    def require_column(self, requested: str, option: str) -> str:
        """Return `find(requested)`, or raise a StudyError that names `option`."""
        if (name := self.find_column(requested)) is None:
            raise self._build_unknown_error(requested, option)
        return name

    def match_columns(self, requested: str) -> list[str]:
        """Return the columns that match a name or a glob pattern, in table order."""
        if requested in self._columns or not is_pattern(requested):
            return [name] if (name := self.find_column(requested)) else []
        matches = re.compile(translate(requested), re.I).match
        return list(dict.fromkeys(name for spelling, name in self._spellings if matches(spelling)))

    def match_any(self, requested: Iterable[str]) -> list[str]:
        """Return the columns that match any name or pattern, ignoring those that match none."""
        return list(dict.fromkeys(name for item in requested for name in self.match_columns(item)))

    def require_columns(self, requested: Iterable[str], option: str) -> list[str]:
        """Return the columns that match any name or pattern; each must match at least one."""
        names = []
        for item in requested:
            if not (matched := self.match_columns(item)):
                raise self._build_unknown_error(item, option)
            names += matched
        return list(dict.fromkeys(names))

    def _build_unknown_error(self, requested: str, option: str) -> StudyError:
        tables = ", ".join(dict.fromkeys(first.table_name for first, *_ in self._columns.values()))
        return StudyError(
            f"{option} names {requested!r}, but there is no such column in {tables}. "
            + suggest_name(requested, list(self._columns)[:5000])
        )


def is_pattern(name: str) -> bool:
    return any(mark in name for mark in "*?[")
