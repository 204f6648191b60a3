"""File formats. Each reader returns a `RawTable` and does not interpret its columns."""
