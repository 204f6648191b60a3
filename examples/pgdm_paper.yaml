# The analyses of the paper that joins PGDM metric learning to Isomap, for three classes.
# docs/papers.md says where each of its tables and figures appears.
#
#     neurofold run examples/pgdm_paper.yaml
#
# The cohort is SYNTHETIC, of the paper's size (examples/generate.py). Its scores are no evidence
# about any disease.
name: PGDM paper

data:
  # For ADNI, put these lines in place of the whole section:
  #
  #   tables: [ADNIMERGE.csv, UCSFFSX.csv]
  #   label: DX
  #   classes: {AD: [Dementia]}
  #   visits: all
  #   where: {COLPROT: ADNI1, VISCODE: [bl, m06, m12]}
  #   features: [both]
  #
  tables: [synthetic_pgdm.csv.gz]
  id: id
  subject: subject                # a subject's three visits stay on one side of every split
  label: diagnosis
  features: [both]

tasks:
  - [CN, MCI, AD]

space:
  embeddings:
    none: {}
    pca:                          # classical MDS on Euclidean distances gives the same axes
      dimensions: &one_to_thirty [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15,
                                  16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 30]
    isomap: {neighbors: 20, dimensions: *one_to_thirty}
    pgdm_isomap:
      constraints: [{kind: random, pairs: 2000}]
      shrinkage: 0                # the paper's metric, with no Euclidean share
      neighbors: 20
      dimensions: *one_to_thirty
  classifiers:
    svm: {C: [0.001, 0.01]}

evaluation:
  outer: 5
  inner: 5
  repeats: 10
  test_size: 50                   # subjects of each class
  reference: {method: pgdm_isomap}
  # The paper's own protocol, to measure its optimism: complete records only, splits by record,
  # unweighted classes and d = 30.
  paper: {scores: repeats, split_by: row, complete_rows: true, dimensions: 30}
