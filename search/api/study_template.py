"""Render a study, with the reasons for its inferred options, as commented YAML."""

import io
import re
import sys
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.nodes import ScalarNode
from ruamel.yaml.representer import SafeRepresenter

from search.cohort import Cohort, Task
from search.cohort.model import Role
from search.cohort.summary import abbreviate_names
from search.config.data import CONFOUNDS_SET, DataConfig
from search.config.messages import StudyError, Suggestion, format_count, format_list
from search.config.study import UNCONFIRMED_SECTION, Study

_LINE_WIDTH = 100
_MAX_NAMES = 300  # per comment
_INDENT = "  "
_OPTION_NAME = re.compile(r"(?!(?:null|true|false)\Z)[a-z][a-z_]*")
# The options that are shown even if they are not set: an example value, and the columns' role.
_CORE_OPTIONS = {
    "id": ("[COLUMN]", Role.ID),
    "subject": ("COLUMN", Role.SUBJECT),
    "family": ("[COLUMN]", Role.KINSHIP_GROUP),
    "missing": ("[CODE, COLUMN=CODE]", None),
    "not_missing": ("[COLUMN=VALUE]", None),
    "features": ("[COLUMN, PATTERN]", None),
    "include": ("[COLUMN]", None),
    "exclude": ("[COLUMN]", None),
    "site": ("COLUMN", Role.SITE),
    "confounds": ("[COLUMN]", None),
}
# The one-key mappings that the schema also accepts as their value.
_SHORTHAND_KEYS = {
    "tables": "path",
    "id": "column",
    "subject": "column",
    "possible_sites": "column",
}


@dataclass(frozen=True)
class StudyDraft:
    """A study with its inferred options, as far as its tables could be read."""

    study: Study
    cohort: Cohort | None
    tasks: Sequence[Task]
    assumed: Sequence[StudyError]  # `study` has the first suggestion of each
    error: StudyError | None  # one that no suggestion resolves

    def describe_size(self) -> str:
        assert self.cohort is not None
        rows = format_count(len(self.cohort.ids), "row")
        subjects = format_count(len(set(self.cohort.subjects)), "subject")
        features = format_count(len(next(iter(self.cohort.feature_sets.values()))), "feature")
        return f"{rows} of {subjects}, with {features}."


def render_study_file(draft: StudyDraft) -> str:
    """Return the text of a study file that `read_study` parses as `draft.study`."""
    sections = draft.study.model_dump(mode="json", exclude_unset=True, exclude_none=True)
    data = sections.pop("data")
    blocks = [_render_header(draft), _render_assumptions(draft.assumed)]
    blocks.append(_render_data(data, draft.cohort))
    for name, value in sections.items():
        description = Study.model_fields[name].description or ""
        blocks.append(iter([*_render_comment(description), *_render_option(name, value)]))
    return "\n\n".join(filter(None, map("\n".join, blocks))) + "\n"


def _render_header(draft: StudyDraft) -> Iterator[str]:
    yield from _render_comment(
        "A neurofold study. Correct what was inferred wrongly, then pass this file to `neurofold "
        "check` or `neurofold run`. Paths are relative to this file. An option that is deleted is "
        "inferred again, and docs/study-file.md describes them all."
    )
    paragraphs = [f"This study does not run yet. {draft.error}"] if draft.error else []
    if cohort := draft.cohort:
        paragraphs.append(f"The cohort: {draft.describe_size()}")
        counts = cohort.excluded_rows["reason"].value_counts(sort=False)
        if reasons := [f"{count:,} {reason}" for reason, count in counts.items()]:
            paragraphs.append(f"Rows left out: {'; '.join(reasons)}.")
        notices = (*cohort.notices, *(notice for task in draft.tasks for notice in task.notices))
        paragraphs += [f"Note: {notice}" for notice in dict.fromkeys(notices)]
    for paragraph in paragraphs:
        yield "#"
        yield from _render_comment(paragraph)


def _render_assumptions(assumed: Sequence[StudyError]) -> Iterator[str]:
    if not assumed:
        return
    yield from _render_comment(
        "The tables leave these options in doubt, so their values below are assumptions. Correct "
        "those that are wrong, then delete this section. The study does not run until then."
    )
    yield f"{UNCONFIRMED_SECTION}:"
    for error in assumed:
        first, *alternatives = error.suggestions
        yield from _render_comment(str(error), _INDENT)
        yield f"{_INDENT}#   assumed:      {_format_suggestion(first)}"
        yield from (f"{_INDENT}#   or, instead:  {_format_suggestion(s)}" for s in alternatives)
        yield f"{_INDENT}- {first.option}"


def _format_suggestion(suggestion: Suggestion) -> str:
    return f"{suggestion.option}: {_format_value(suggestion.value)}"


def _render_data(data: dict[str, Any], cohort: Cohort | None) -> Iterator[str]:
    # This set is derived from `site` and `confounds`, and would conflict with an edit of either.
    confounds_set = data.get("features", {}).get(CONFOUNDS_SET, {})
    if confounds_set.get("space") == {"embeddings": {"none": {}}} and len(confounds_set) == 2:
        del data["features"][CONFOUNDS_SET]
    yield "data:"
    for name, field in DataConfig.model_fields.items():
        value = data.get(name)
        is_set = value is not None and (value or field.default is None)
        if not (is_set or name in _CORE_OPTIONS):
            continue
        if name != "tables":
            yield ""
        yield from _render_comment(field.description or "", _INDENT)
        for inference in _describe_inferences(name, bool(is_set), cohort) if cohort else ():
            yield from _render_comment(inference, _INDENT, bullet="* ")
        if is_set:
            yield from _render_option(name, _abbreviate(value, _SHORTHAND_KEYS.get(name)), _INDENT)
        else:
            yield f"{_INDENT}# {name}: {_CORE_OPTIONS[name][0]}"


def _describe_inferences(option: str, is_set: bool, cohort: Cohort) -> Iterator[str]:
    """Yield what the tables show about `option`, beyond its value."""
    columns = cohort.columns
    if option == "tables":
        for source in cohort.sources.itertuples():
            shape = f"{source.rows:,} rows, {source.columns:,} columns"
            yield f"{source.table} ({source.format}): {shape}"
    elif option == "label" and 0 < len(cohort.classes) <= _MAX_NAMES:
        counts = (f"{name} ({mask.sum():,})" for name, mask in cohort.classes.items())
        yield f"Rows by class: {', '.join(counts)}"
    elif option == "features":
        for name, members in cohort.feature_sets.items():
            yield f"{name} has {format_count(len(members), 'column')}: {_list_names(members)}"
    elif option == "include":
        unused = columns[columns["role"] == Role.UNUSED]
        for reason, names in unused.groupby("reason", sort=False)["column"]:
            yield f"Not used ({reason}): {_list_names(names)}"
    elif option == "missing" and not is_set:
        yield "No code was found."
    elif option == "missing":
        yield "To read an inferred code as a measurement, move its entry to `not_missing`."
    elif not is_set and option in _CORE_OPTIONS and (role := _CORE_OPTIONS[option][1]):
        yield _describe_unset_role(role, cohort)


def _describe_unset_role(role: Role, cohort: Cohort) -> str:
    if role is Role.SITE and cohort.possible_sites:
        return (
            f"Found: {_list_names(cohort.possible_sites)}. If it predicts the label, the verdict "
            "must hold within it. Setting `site` also adds a baseline, and allows `harmonize`."
        )
    matches = cohort.columns[cohort.columns["role"] == role]
    if names := [f"{row.column} in {row.table}" for row in matches.itertuples()]:
        return f"Found: {format_list(names)}."
    if role is Role.SUBJECT and len(set(cohort.subjects)) < len(cohort.ids):
        return "Found from the ids or from duplicate rows, as the notes above say."
    if role is Role.SUBJECT:
        return "Each row is a different subject."
    return "None was found."


def _list_names(names: Iterable[str]) -> str:
    return format_list(abbreviate_names(list(dict.fromkeys(names))), _MAX_NAMES)


def _abbreviate(value: Any, key: str | None) -> Any:
    """Return `value`, or each of its elements, with `{key: x}` replaced by `x`."""
    if isinstance(value, list):
        return [_abbreviate(element, key) for element in value]
    is_shorthand = isinstance(value, dict) and value.keys() == {key}
    # A bare `a=(b)` would be parsed as a column and a pattern.
    return value[key] if is_shorthand and "=" not in value[key] else value


def _render_option(name: str, value: Any, indent: str = "") -> list[str]:
    """Return the option on one line if it fits, or else with a line for each element."""
    line = f"{indent}{name}: {_format_value(value)}"
    if len(line) <= _LINE_WIDTH or not isinstance(value, list | dict):
        return [line]
    if isinstance(value, list):
        elements = [f"- {_format_value(element)}" for element in value]
    else:
        elements = [_format_value({key: element})[1:-1] for key, element in value.items()]
        if any(element.startswith("? ") for element in elements):  # a key too long for a block
            return [line]
    return [f"{indent}{name}:", *(f"{indent}{_INDENT}{element}" for element in elements)]


class _Representer(SafeRepresenter):
    def represent_text(self, text: str) -> ScalarNode:
        """Use double quotes, the only style that can escape every character, except for words."""
        style = None if _OPTION_NAME.fullmatch(text) else '"'
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)


_Representer.add_representer(str, _Representer.represent_text)


def _format_value(value: Any) -> str:
    """Return `value` as YAML on one line."""
    yaml, text = YAML(typ="safe", pure=True), io.StringIO()
    yaml.Representer = _Representer
    yaml.default_flow_style, yaml.width = True, sys.maxsize
    yaml.sort_base_mapping_type_on_output = False  # type: ignore[assignment]
    yaml.dump(value, text)
    return text.getvalue().removesuffix("\n...\n").rstrip("\n")  # without the document marker


def _render_comment(text: str, indent: str = "", bullet: str = "") -> list[str]:
    """Return `text` as comment lines, escaping the characters that would end or invalidate one."""
    escaped = "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
    return textwrap.wrap(
        escaped,
        _LINE_WIDTH,
        initial_indent=f"{indent}# {bullet}",
        subsequent_indent=f"{indent}# {' ' * len(bullet)}",
        break_long_words=False,
        break_on_hyphens=False,
    )
