"""Select the rows of a cohort, and assign a role to each column."""
