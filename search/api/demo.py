"""Run a small study on a synthetic cohort."""

from pathlib import Path
from tempfile import TemporaryDirectory

from search.api.running import run
from search.cohort.synthetic import make_subtypes_cohort, synthetic_cohort
from search.storage.files import write_file
from search.storage.results import Results
from search.terminal import Terminal

TABLE_FILE, TEMPLATE_FILE = "tables/synthetic_cohort.csv", "demo.yaml"
STUDY_TEMPLATE = """\
# A template: point `tables` at your own files, and run it with `neurofold run`.
# {table} is generated. Its scores are no evidence about any disease.
name: {name}
data:
  tables: [{table}]
  id: id
  subject: subject
  label: diagnosis
tasks:
  - [{classes}]    # the last class is positive
space:              # a small grid; delete this section to search the default one
  embeddings:
    none: {{}}
    pca: {{dimensions: [2, 5, 10]}}
    lle: {{neighbors: [10, 20, 40], dimensions: [2, 5, 10]}}
    isomap: {{neighbors: [10, 30], dimensions: [2, 5, 10]}}
    pgdm_isomap:
      constraints: [{{kind: random, pairs: 500}}, {{kind: local, neighbors: 10}}]
      shrinkage: [0.5]
      neighbors: [20]
      dimensions: [2, 5, 10]
  classifiers:
    lda: {{shrinkage: [0.5]}}
    elastic_net: {{C: [0.01, 0.1], l1_ratio: [0.5]}}
    svm: {{C: [0.01]}}
"""


def run_demo(
    directory: Path, *, subtypes: bool = False, workers: int | None = None, mlflow: bool = True
) -> Results:
    """Run the demo in `directory`, and leave its table and `demo.yaml` there as a template."""
    if subtypes:
        cohort, name, classes = make_subtypes_cohort(), "synthetic subtypes", "CN, AD"
    else:
        cohort, name, classes = synthetic_cohort(), "synthetic demo", "sMCI, cMCI"
    study = STUDY_TEMPLATE.format(table=TABLE_FILE, name=name, classes=classes)
    with TemporaryDirectory() as temporary:
        write_file(Path(temporary, TABLE_FILE), cohort.to_csv(index=False))
        write_file(Path(temporary, TEMPLATE_FILE), study)
        results = run(Path(temporary, TEMPLATE_FILE), directory, workers=workers, mlflow=mlflow)
    if not (directory / TEMPLATE_FILE).exists():  # the user may have edited it
        write_file(directory / TEMPLATE_FILE, study)
    Terminal().print_line(f"Template for your own study: {directory / TEMPLATE_FILE}")
    return results
