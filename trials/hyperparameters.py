"""The base class for the hyperparameters of embedding families and learners."""

from typing import Any

from pydantic import BaseModel, ConfigDict

# Each option's values, as a study file gives them: {"neighbors": [10, 20], "dimensions": [2, 5]}.
ParameterGrid = dict[str, list[Any]]


class Hyperparameters(BaseModel):
    """One value for each option. Fields are typed, bounded, described and have a default."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    def get_complexity(self) -> tuple[float, ...]:
        """Return a sort key within one subclass. A tie in the metric goes to the smaller key."""
        return ()
