"""Logistic and linear regression with an elastic-net penalty (Zou and Hastie 2005)."""
