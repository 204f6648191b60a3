"""Regenerate the option tables of study-file.md. Usage: python docs/generate_options.py"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import get_args

from pydantic import BaseModel

from search import Study
from trials.families import FAMILIES
from trials.learners import LEARNERS

PAGE = Path(__file__).with_name("study-file.md")
MARKER = "<!-- What follows is written by generate_options.py. -->\n"
N_ROWS = 190


type SectionPaths = dict[type[BaseModel], str]  # the option path that documents each section


def iter_sections(annotation: object) -> Iterator[type[BaseModel]]:
    """Yield the pydantic models in a type annotation."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from iter_sections(argument)


def format_value(value: object) -> str:
    """Return `value` as inline code in YAML's flow style."""
    return f"`{json.dumps(value, default=dict).replace('"', '')}`"


def render_option_table(
    title: str, model: type[BaseModel], default_grid: dict, section_paths: SectionPaths
) -> Iterator[str]:
    """Yield the Markdown table of `model`, then those of its sections not in `section_paths`."""
    yield f"\n### {title}\n\n| Option | Default | Meaning |\n|---|---|---|\n"
    new_sections = []
    for name, field in model.model_fields.items():
        default, description = default_grid.get(name, field.default), field.description
        assert description, f"{title}.{name} has no description"
        for section in iter_sections(field.annotation):
            if section in section_paths:
                description += f" Options as for {section_paths[section]}."
            else:
                section_paths[section] = f"`{title.strip('`')}.{name}`".replace("Top level.", "")
                new_sections.append(section)
        is_empty = default is None or isinstance(default, BaseModel) or default in ((), {})
        cell = "required" if field.is_required() else "" if is_empty else format_value(default)
        yield f"| `{name}` | {cell} | {description} |\n"
    if "dimensions" in default_grid:
        cell = format_value(default_grid["dimensions"])
        yield f"| `dimensions` | {cell} | The number of axes, d. |\n"
    for section in new_sections:
        kind = section.model_fields.get("kind")
        heading = section_paths[section] + (f", {kind.default}" if kind else "")
        yield from render_option_table(heading, section, {}, section_paths)


def render_page() -> str:
    """Return study-file.md, with everything after `MARKER` generated from the schema."""
    section_paths: SectionPaths = {}
    parts = [PAGE.read_text().partition(MARKER)[0], MARKER, "\n## Every option\n"]
    parts += render_option_table("Top level", Study, {}, section_paths)
    parts.append(f"\n## Families and classifiers\n\nThe defaults are those for {N_ROWS} rows.\n")
    for name, family in FAMILIES.items():
        if grid := family.get_default_grid(N_ROWS):
            title = f"`space.embeddings.{name}`"
            parts += render_option_table(title, family.hyperparameters_type, grid, section_paths)
    documented = set()
    for target_type, learners in LEARNERS.items():
        suffix = "" if target_type == "classification" else f", for {target_type}"
        for name, learner in learners.items():
            model = learner.hyperparameters_type
            if (name, model) not in documented:
                documented.add((name, model))
                title = f"`space.classifiers.{name}`{suffix}"
                parts += render_option_table(title, model, learner.default_grid, section_paths)
    return "".join(parts)


if __name__ == "__main__":
    PAGE.write_text(render_page())
