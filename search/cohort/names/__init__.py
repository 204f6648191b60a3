"""Name lists: brain regions, and the roles that column names suggest."""
