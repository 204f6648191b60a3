name: format 1
data:
  tables:
  - {path: tables/synthetic.csv}
  label: dx
  id:
  - {column: id}
  subject: {column: subject}
  classes: {}
  where: {}
  missing: []
  features:
    none:
      columns: [m*, genotype]
      space:
        embeddings:
          none: {}
        classifiers:
          gaussian_svm:
            C: [1.0]
            gamma: [1.0]
    pca:
      columns: [m*, genotype]
      space:
        embeddings:
          pca:
            dimensions: [2, 4]
        classifiers:
          svm:
            C: [1.0]
    lle:
      columns: [m*, genotype]
      space:
        embeddings:
          lle:
            neighbors: [6, 10]
            dimensions: [2, 4]
        classifiers:
          elastic_net:
            C: [1.0]
            l1_ratio: [0.5]
    isomap:
      columns: [m*, genotype]
      space:
        embeddings:
          isomap:
            neighbors: [6]
            dimensions: [2, 4]
        classifiers:
          lda:
            shrinkage: [0.5]
    pgdm_isomap:
      columns: [m*, genotype]
      space:
        embeddings:
          pgdm_isomap:
            constraints:
            - {kind: random, pairs: 100}
            shrinkage: [0.5]
            neighbors: [6]
            dimensions: [3]
        classifiers:
          lda:
            shrinkage: [0.5]
    confounds:
      columns: [centre, age]
      space:
        embeddings:
          none: {}
  include: [m0, m1]
  exclude: []
  visits: all
  quality: usable
  site: centre
  harmonize: true
  head_size: skull
  confounds: [age]
  describe: [age]
tasks:
- [CN, AD]
- [CN, MCI, AD]
space:
  embeddings:
    none: {}
  classifiers:
    lda:
      shrinkage: [0.5]
evaluation:
  outer: 3
  inner: 3
  repeats: 0
  test_size: 0.2
  refit: classifier
  threshold: zero
  baseline: false
  permutations: 0
  reference: {method: search}
tracking: {experiment: neurofold, share_subjects: false}
seed: 0
