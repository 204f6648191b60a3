"""The base class of the study file's sections, and suggestions for mistyped names."""

from collections.abc import Iterable
from difflib import get_close_matches
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, model_validator


def suggest_name(name: object, valid: Iterable[str]) -> str:
    """Return a sentence that suggests the closest `valid` name, or lists the first 12."""
    by_lowercase = {choice.casefold(): choice for choice in valid}
    for nearest in get_close_matches(str(name).casefold(), by_lowercase, n=1):
        return f"Did you mean {by_lowercase[nearest]!r}?"
    choices = list(by_lowercase.values())
    return f"Choose from: {', '.join(choices[:12])}{', ...' if len(choices) > 12 else '.'}"


def check_known_names(kind: str, names: Iterable[object], valid: Iterable[str]) -> None:
    valid = list(valid)
    for name in names:
        if name not in valid:
            raise ValueError(f"unknown {kind} {name!r}. {suggest_name(name, valid)}")


def coerce_to_cell(value: Any) -> Any:
    """Return a YAML boolean or date as the text that a table cell would hold."""
    if isinstance(value, bool):
        return str(value).lower()
    return value.isoformat() if hasattr(value, "isoformat") else value


Cell = Annotated[str, BeforeValidator(coerce_to_cell)]


class ConfigSection(BaseModel):
    """An immutable section of options. Field descriptions are the user documentation."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True
    )

    @model_validator(mode="before")
    @classmethod
    def _check_option_names(cls, value: Any) -> Any:
        if isinstance(value, dict):
            check_known_names("option", value, cls.model_fields)
        return value
