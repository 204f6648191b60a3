"""Metrics, confidence intervals and hypothesis tests on held-out scores."""
