name: classes
data:
  tables:
  - {path: tables/synthetic.csv}
  label: dx
  continuous: false
  id:
  - {column: id}
  subject: {column: subject}
  classes: {}
  where: {}
  missing: []
  not_missing: []
  features:
    all:
      columns: []
      combine: [lle, forest]
    forest:
      columns: [m*]
      space:
        embeddings:
          none: {}
        classifiers:
          extra_trees:
            trees: [10]
    pca:
      columns: [m*]
      space:
        embeddings:
          pca:
            dimensions: [2]
        classifiers:
          lda:
            shrinkage: [0.5]
    lle:
      columns: [m*]
      space:
        embeddings:
          lle:
            neighbors: [6]
            dimensions: [2]
        classifiers:
          lda:
            shrinkage: [0.5]
    isomap:
      columns: [m*]
      space:
        embeddings:
          isomap:
            neighbors: [6]
            dimensions: [2]
        classifiers:
          lda:
            shrinkage: [0.5]
    pgdm_isomap:
      columns: [m*]
      space:
        embeddings:
          pgdm_isomap:
            constraints:
            - {kind: all}
            shrinkage: [0.5]
            neighbors: [6]
            dimensions: [2]
        classifiers:
          lda:
            shrinkage: [0.5]
    normal_scores:
      columns: [m*]
      space:
        embeddings:
          normal_scores: {}
        classifiers:
          lda:
            shrinkage: [0.5]
    kernel:
      columns: [m*]
      space:
        embeddings:
          kernel: {}
        classifiers:
          lda:
            shrinkage: [0.5]
  include: []
  exclude: []
  visits: all
  quality: usable
  harmonize: false
  head_size: false
  confounds: []
  describe: [age]
tasks:
- [CN, AD]
space:
  embeddings:
    none: {}
    pca:
      dimensions: [2, 5, 8]
    lle:
      neighbors: [3, 6, 12]
      dimensions: [2, 5, 8]
    isomap:
      neighbors: [4, 12]
      dimensions: [2, 5, 8]
    pgdm_isomap:
      constraints:
      - {kind: all}
      - {kind: random, pairs: 36}
      - {kind: local, neighbors: 6}
      shrinkage: [0.0, 0.5]
      neighbors: [4, 12]
      dimensions: [2, 5, 8]
    normal_scores: {}
    kernel: {}
    trees: {}
  classifiers:
    lda:
      shrinkage: [0.1, 0.5, 0.9]
    elastic_net:
      C: [0.01, 0.1, 1.0]
      l1_ratio: [0.0, 0.5]
    svm:
      C: [0.01, 0.1, 1.0]
  screen: true
evaluation:
  outer: 2
  inner: 3
  repeats: 0
  test_size: 0.2
  refit: classifier
  threshold: zero
  baseline: false
  margin: 0.02
  model: ensemble
  permutations: 0
  importance: false
  reference: {method: ensemble}
report:
  class_names: {}
  prevalence: []
tracking: {experiment: neurofold, share_subjects: false}
seed: 0
