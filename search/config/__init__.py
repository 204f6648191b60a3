"""The schema of the study file, and its YAML reader and writer."""
