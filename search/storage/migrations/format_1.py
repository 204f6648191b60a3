"""Convert the result tables of format 1. Later formats have the current columns."""

import numpy as np
import pandas as pd

from search.config.study import Study
from search.storage.directory import Manifest
from search.storage.migrations.format_1_calibration import compute_calibration_table
from search.wording.procedures import describe_format_1_procedures


def upgrade_tables(
    tables: dict[str, pd.DataFrame], manifest: Manifest, study: Study
) -> dict[str, pd.DataFrame]:
    """Return `tables` with the current columns and tables; those of later formats are unchanged.

    Format 1 identified a method by its name alone, and tested a gain without an interval.
    """
    if manifest.format_version > 1:
        return tables
    results, comparisons = tables["results"], tables["comparisons"]
    name_parts = results["method"].str.extract(r"^(?!search$|ensemble$)([^+]+)\+?(.+)?")
    results = results.assign(
        family=name_parts[0], classifier=name_parts[1], blended=results["method"] == "ensemble"
    )
    if len(comparisons):
        is_family = ~comparisons["method"].str.contains(r"^search$|^ensemble$|\+")
        beats = comparisons["beats"].astype("boolean")
        comparisons = comparisons.assign(
            auc_gain_low=np.nan,
            auc_gain_high=np.nan,
            verdict=beats.map({True: "helps", False: "undecided"}),
            main=is_family | (comparisons["features"] != comparisons["baseline_features"]),
            people_to_decide=np.nan,
        )
    procedures = describe_format_1_procedures(manifest, study)
    return tables | {
        "results": results,
        "comparisons": comparisons,
        "calibration": compute_calibration_table(tables["predictions"], manifest, study.seed),
        "procedures": pd.DataFrame(procedures, columns=["topic", "text"]),
    }
