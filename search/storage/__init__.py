"""The study directory: plain files that record a study's plan, results and final models."""
