name: quantity
data:
  tables:
  - {path: tables/synthetic.csv}
  label: age
  continuous: true
  id:
  - {column: id}
  subject: {column: subject}
  classes: {}
  where: {}
  missing: []
  not_missing: []
  features:
    selected:
      columns: [m*]
  include: []
  exclude: []
  visits: all
  quality: usable
  harmonize: false
  head_size: false
  confounds: []
  describe: []
space:
  embeddings:
    none: {}
    lle:
      neighbors: [6]
      dimensions: [2]
    kernel: {}
  classifiers:
    ridge:
      alpha: [1.0, 10.0, 30.0, 100.0, 300.0, 1000.0, 10000.0]
  screen: false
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
