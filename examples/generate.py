"""Write the synthetic cohorts of the two example studies. No value comes from a real subject.

Usage: python examples/generate.py
"""

from pathlib import Path

import pandas as pd

from search.cohort.synthetic import LLE_PAPER_SIZES, PGDM_PAPER_SIZES, synthetic_cohort

OUTPUT_DIRECTORY = Path(__file__).parent


def generate_lle_cohort() -> pd.DataFrame:
    """Return one scan per subject at the first visit, and yearly clinical scores for 3 years."""
    table = _round_features(synthetic_cohort(seed=0, sizes=LLE_PAPER_SIZES, visits=4))
    table.loc[table["months"] > 0, _get_feature_columns(table)] = None
    return table


def generate_pgdm_cohort() -> pd.DataFrame:
    """Return three scans per subject; 2,158 scans have no missing value."""
    return _round_features(
        synthetic_cohort(seed=0, sizes=PGDM_PAPER_SIZES, visits=3, incomplete=0.125)
    )


def _get_feature_columns(table: pd.DataFrame) -> pd.Index:
    return table.loc[:, "Left-Lateral-Ventricle":].columns  # type: ignore[misc]


def _round_features(table: pd.DataFrame) -> pd.DataFrame:
    """Round volumes to 1 mm³ and thicknesses to 0.01 mm, to keep the files small."""
    return table.round(
        {name: 2 if name.endswith("thickness") else 0 for name in _get_feature_columns(table)}
    )


COHORTS = {
    "synthetic_lle.csv.gz": generate_lle_cohort,
    "synthetic_pgdm.csv.gz": generate_pgdm_cohort,
}

if __name__ == "__main__":
    for name, generate_cohort in COHORTS.items():
        compression = {"method": "gzip", "mtime": 0}  # no timestamp, so the bytes are reproducible
        generate_cohort().to_csv(
            OUTPUT_DIRECTORY / name, index=False, float_format="%.8g", compression=compression
        )
