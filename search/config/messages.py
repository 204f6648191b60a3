"""The user-facing error type, and formatting shared by messages."""

import shlex
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from string.templatelib import Interpolation, Template, convert

type FlagValue = str | bool | Sequence[str]


def format_flag(option: str, value: FlagValue) -> str:
    """Return the shell-quoted command-line arguments that set `option` to `value`.

    Examples
    --------
    >>> print(format_flag("positive", "amyloid high"), format_flag("continuous", False))
    --positive 'amyloid high' --no-continuous
    >>> print(format_flag("not_missing", ["-4", "EDUC=99"]))
    --not-missing=-4 --not-missing EDUC=99
    """
    name = option.replace("_", "-")
    if isinstance(value, bool):
        return f"--{name}" if value else f"--no-{name}"
    values = [value] if isinstance(value, str) else list(dict.fromkeys(value))
    if not any(text.startswith("-") for text in values):
        return shlex.join([f"--{name}", *values])
    # argparse would take a separate argument that starts with "-" for a flag.
    return " ".join(
        f"--{name}{'=' if text.startswith('-') else ' '}{shlex.quote(text)}" for text in values
    )


@dataclass(frozen=True)
class Suggestion:
    """A value of a study option that resolves an error.

    A flag replaces the study file's list, so a list must repeat the entries that are already set.
    """

    option: str
    value: FlagValue

    def __str__(self) -> str:
        setting = f": {str(self.value).lower()}" if isinstance(self.value, bool) else ""
        return f"`{self.option}{setting}` ({format_flag(self.option, self.value)})"


class StudyError(ValueError):
    """Raised for an invalid study or input that the user can correct.

    The message names the cause and the fix. The command line prints it without a traceback.

    Parameters
    ----------
    problem : str
        The cause, and any fix that needs no study option.
    advice : str or string.templatelib.Template, optional
        The fixes that need a study option. The suggestions that a template interpolates are
        alternatives, the most cautious one first.

    Examples
    --------
    >>> from search import Study, StudyError
    >>> try:
    ...     Study(data={"tables": ["cohort.csv"]})
    ... except StudyError as error:
    ...     print(error)
    data.label is required.
    """

    def __init__(self, problem: str, advice: str | Template = "") -> None:
        parts = [advice] if isinstance(advice, str) else list(advice)
        values = [part.value for part in parts if isinstance(part, Interpolation)]
        self.problem = problem
        self.advice = "".join(map(_format_template_part, parts))
        self.suggestions = tuple(value for value in values if isinstance(value, Suggestion))
        super().__init__(f"{problem} {self.advice}" if self.advice else problem)


def _format_template_part(part: str | Interpolation) -> str:
    if isinstance(part, str):
        return part
    return format(convert(part.value, part.conversion), part.format_spec)


@contextmanager
def omit_study_advice() -> Iterator[None]:
    """Remove the advice on study options from errors, for a model, whose options are fixed."""
    try:
        yield
    except StudyError as error:
        if error.advice:
            error.advice, error.suggestions = "", ()
            error.args = (f"{error.problem} Correct the table: a model's options are fixed.",)
        raise


def format_count(count: int, noun: str) -> str:
    """Return `count` with `noun` in the singular or plural: "1 row", "1,200 classes"."""
    suffix = "" if count == 1 else "es" if noun.endswith(("ch", "s")) else "s"
    return f"{count:,} {noun}{suffix}"


def format_list(names: Iterable[str], max_items: int = 12) -> str:
    """Return "a, b and c", replacing the names beyond `max_items` with their count."""
    shown = list(names)
    if len(shown) > max_items:
        shown = [*shown[: max_items - 1], f"{len(shown) - max_items + 1:,} more"]
    return " and ".join(filter(None, [", ".join(shown[:-1]), *shown[-1:]]))


def suggest_not_missing(word: str) -> str:
    """Return advice for a category that is also a default spelling of a missing value."""
    return f"It is read as missing unless the study's `data` has `not_missing: ['{word}']`."
