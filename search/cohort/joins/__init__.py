"""Join the source tables by id, and identify the subject and time of each row."""
