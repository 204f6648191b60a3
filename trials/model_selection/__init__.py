"""Nested cross-validation: splits, inner scores, selection, ensembles and refits."""
