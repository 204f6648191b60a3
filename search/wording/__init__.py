"""The wording of methods and verdicts, shared by the terminal, the report, MLflow and the tables.

This package sits just above `search.config`, so that every other layer can call it. It imports
plans, results and report views for type checking only.
"""
