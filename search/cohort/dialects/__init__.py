"""Table dialects: the conventions of one data source or program, and their registry."""

from search.cohort.dialects.adni import AdniDialect
from search.cohort.dialects.atlases import AtlasDialect
from search.cohort.dialects.base import Dialect
from search.cohort.dialects.freesurfer import FreeSurferDialect
from search.cohort.dialects.long_form import LongFormDialect
from search.cohort.joined_table import JoinedTable

# Each hook runs in this order. AtlasDialect is last: it is the fallback for unclaimed tables.
DIALECTS: tuple[Dialect, ...] = (
    FreeSurferDialect(),
    LongFormDialect(),
    AdniDialect(),
    AtlasDialect(),
)
MARKER_COLUMNS = tuple(name for dialect in DIALECTS for name in dialect.marker_columns)


def may_need_decoding(table: JoinedTable) -> bool:
    """Return whether, judging by the headers, any dialect may change the cells of `table`."""
    return any(dialect.may_need_decoding(table) for dialect in DIALECTS)
