"""Write reports for tests, and parse them."""

import re
from html.parser import HTMLParser
from xml.etree import ElementTree

from search.report import TARGET_REPORTS, render_template, write_report
from search.report.figures.canvas import SavedFigure
from search.report.view import build_views
from search.storage.files import read_table
from tests.studies import run_in_process

MINIMAL_SPACE = {"embeddings": ["none"], "classifiers": {"lda": {"shrinkage": 0.5}}}
UNSAFE_CLASSES = ("<script>alert(1)</script>", "_$\\frac{$ 阿", "=1+1 ../up", "{{ 7 * 7 }}")
UNSAFE_FEATURE = '"><img src=x onerror=alert(1)> $x^$ \x07'


class ReportPage(HTMLParser):
    """A report's visible text, links, paragraphs and tables by caption."""

    def __init__(self, results, html=None):
        super().__init__()
        self.n_scripts, self.anchors, self.paragraphs = 0, [], []
        self.tags, self.links, self.text, self.tables = set(), [], "", {}
        self._caption, self._open_tags = "", []
        if html is None:
            html = (results.folder / "report.html").read_text(encoding="utf-8")
        self.feed(re.sub(r"\s+", " ", html))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.n_scripts += tag == "script"
        self.anchors += [value for name, value in attributes if name == "id"]
        self.links += [value for name, value in attributes if name in ("src", "href")]
        if tag == "figcaption":
            self._caption = ""
        elif tag == "p":
            self.paragraphs.append("")
        elif tag == "tr":
            self.tables.setdefault(self._caption, []).append([])
        elif tag in ("td", "th"):
            self.tables[self._caption][-1].append("")
        if tag in ("figcaption", "p", "td", "th", "style", "script"):
            self._open_tags.append(tag)

    def handle_endtag(self, tag):
        if self._open_tags[-1:] == [tag]:
            self._open_tags.pop()

    def handle_data(self, text):
        if self._open_tags == ["figcaption"]:
            self._caption += text
        elif self._open_tags in (["td"], ["th"]):
            self.tables[self._caption][-1][-1] += text
        elif self._open_tags == ["p"]:
            self.paragraphs[-1] += text
        if self._open_tags not in (["style"], ["script"]):
            self.text += text

    @property
    def first_screen(self):
        return re.split(r"(?:Table|Figure) 1\.", self.text)[0]

    @property
    def methods(self):
        return self.text.rpartition("Data. ")[2].partition("Checklist")[0]

    def get_table(self, caption, index=0):
        return [rows for title, rows in self.tables.items() if caption in title][index]


def build_search_views(results):
    return build_views(results, TARGET_REPORTS[results.manifest.searches[0].target_type])


def render_section(results, name):
    """Return one section, of the first search if it is per search, without saving its figures."""
    views = build_search_views(results)

    def discard_figure(*args, **kwargs):
        return SavedFigure("", 1, "")

    template = f"sections/{name}.html.jinja"
    return ReportPage(results, render_template(template, views, [], discard_figure, view=views[0]))


def run_and_report(study, directory):
    results = run_in_process(study, directory)
    write_report(results)
    return results


def read_figure_index(results):
    return read_table(results.folder / "figures/index.csv")


def read_svg_text(path):
    return " ".join(ElementTree.parse(path).getroot().itertext())


def parse_number(text):
    return float(text.replace("−", "-").rstrip("%ab"))
