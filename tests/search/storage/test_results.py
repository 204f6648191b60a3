import pandas as pd

from search.storage.results import find_frequently_evaluated


def test_candidate_evaluated_in_few_folds_does_not_represent_its_family():
    candidates = pd.DataFrame(
        {
            "embedding": ["lle", "lle", "lle", "pgdm_isomap", "pgdm_isomap", "pgdm_isomap"],
            "wins": [30, 10, 0, 0, 0, 0],
            "screened_out_folds": [0, 20, 21, 24, 30, 39],
        }
    )
    assert find_frequently_evaluated(candidates).tolist() == [True, True, False, True, True, False]
    assert find_frequently_evaluated(candidates.drop(columns="screened_out_folds")).all()
