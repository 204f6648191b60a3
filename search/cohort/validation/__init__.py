"""Checks for leakage, site effects, near duplicates and implausible values."""
