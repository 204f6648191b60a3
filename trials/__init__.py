"""Fitting and evaluation of candidates. Pure computation: no Ray, MLflow, files or plots."""
