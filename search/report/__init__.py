"""Render a study directory's tables as report.html and its figures.

Each section's text and order are in `templates/sections`. A template gets its tables from
`cohort`, `performance` and `selection`, and its figures from `figures`. What differs by target type
comes from a `TargetReport` and from that type's macros in `templates/targets`.
"""

import hashlib
import itertools
import re
from base64 import b64encode
from collections.abc import Callable, Sequence
from functools import cache
from importlib.resources import files
from typing import Any

import pandas as pd
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from search.config.messages import format_count, format_list
from search.report import cohort, performance, selection, tables
from search.report.classification import ClassificationReport
from search.report.figures import canvas
from search.report.figures import classification as classification_figures
from search.report.figures import cohort as cohort_figures
from search.report.figures import features as feature_figures
from search.report.figures import performance as performance_figures
from search.report.figures.classification import render_roc_png
from search.report.regression import RegressionReport
from search.report.view import SearchView, TargetReport, apply_class_names, build_views, to_rows
from search.storage.directory import describe_revision
from search.storage.files import write_file
from search.storage.results import Results, StoredValidation, read_validations
from search.storage.transaction import open_transaction
from search.wording import formatting, methods, procedures, verdicts

__all__ = ["render_roc_png", "write_report"]

REPORT_FILE = "report.html"
TARGET_REPORTS: dict[str, TargetReport] = {
    "classification": ClassificationReport(),
    "regression": RegressionReport(),
}


def write_report(results: Results) -> None:
    """Write `report.html` and `figures/` into a study directory, from its tables alone.

    A file that was edited since it was written is first copied to `backups/`.

    Parameters
    ----------
    results : Results
        A finished study, as `search.run` or `search.load_results` returns it.

    Examples
    --------
    >>> from search import load_results
    >>> from search.report import write_report
    >>> write_report(load_results("my-study"))  # doctest: +SKIP
    """
    validations = read_validations(results.folder, results.manifest)
    results, validations = apply_class_names(results, validations)
    target = TARGET_REPORTS[results.manifest.searches[0].target_type]
    views = build_views(results, target)
    script = (files(__name__) / "templates/page.js").read_text(encoding="utf-8")
    with open_transaction(results.folder) as transaction, canvas.use_report_style():
        writer = canvas.FigureWriter(transaction, results.manifest.synthetic)
        page = render_template(
            "page.html.jinja",
            views,
            validations,
            writer.save_figure,
            script=script,
            script_hash=b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        )
        target.save_method_figures(views, writer)
        writer.write_index()
        write_file(transaction.stage(REPORT_FILE, derived=True), page)


def render_template(
    name: str,
    views: Sequence[SearchView],
    validations: Sequence[StoredValidation],
    save_figure: Callable[..., canvas.SavedFigure],
    **variables: Any,
) -> str:
    """Return the HTML of the page, or of one section. Each figure goes through `save_figure`."""
    results = views[0].results
    template = _create_environment().get_template(name)
    return template.render(
        results=results,
        target=views[0].target,
        views=views,
        views_by_key={(view.record.task, view.record.features): view for view in views},
        primary_views=[view for view in views if view.is_primary],
        validations=validations,
        revisions=[describe_revision(revision) for revision in results.manifest.revisions],
        save_figure=save_figure,
        figure_numbers=itertools.count(1),
        table_numbers=itertools.count(1),
        rendered_sections={},  # filled by the `section` macro, for the menu and the checklist
        **variables,
    )


@cache
def _create_environment() -> Environment:
    environment = Environment(
        loader=PackageLoader(__name__),
        autoescape=True,
        undefined=StrictUndefined,
        extensions=["jinja2.ext.do"],
    )
    filters: tuple[Callable[..., Any], ...] = (
        formatting.capitalize_first,
        formatting.format_estimate,
        formatting.format_integer,
        formatting.format_interval,
        formatting.format_number,
        formatting.format_p_value,
        formatting.format_percent,
        formatting.get_full_title,
        formatting.get_step_title,
        format_count,
        format_list,
        canvas.shorten_label,
        to_rows,
        next,
    )
    environment.filters |= {function.__name__: function for function in filters}
    environment.filters["collapse_whitespace"] = _collapse_whitespace
    environment.tests["missing"] = pd.isna
    environment.globals.update(
        SYNTHETIC_MARK=formatting.SYNTHETIC_MARK,
        get_procedure=procedures.get_procedure,
        methods=methods,
        verdicts=verdicts,
        tables=tables,
        cohort=cohort,
        performance=performance,
        selection=selection,
        classification_figures=classification_figures,
        cohort_figures=cohort_figures,
        feature_figures=feature_figures,
        performance_figures=performance_figures,
    )
    return environment


def _collapse_whitespace(html: str) -> Markup:
    """Return `html`, escaped unless it is markup, without the templates' line breaks."""
    return Markup(re.sub(r"\s+", " ", Markup.escape(html), flags=re.ASCII).strip())
