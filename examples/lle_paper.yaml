# The analyses of "Locally Linear Embedding (LLE) for MRI based Alzheimer's Disease
# Classification". docs/papers.md says where each of its tables and figures appears.
#
#     neurofold run examples/lle_paper.yaml
#
# The cohort is SYNTHETIC, of the paper's size (examples/generate.py). Its scores are no evidence
# about any disease.
name: LLE paper

data:
  # For ADNI, put these lines in place of those down to `describe`:
  #
  #   tables: [ADNIMERGE.csv, UCSFFSX.csv]
  #   label: DX
  #   follow_up: {horizon: 36}    # CN, sMCI, cMCI and AD, from three years of diagnoses
  #   where: {COLPROT: ADNI1}
  #   describe: [PTGENDER, APOE4, AGE, MMSE, ADAS11, LDELTOTAL, CDRSB]
  #
  tables: [synthetic_lle.csv.gz]
  id: id
  subject: subject
  label: diagnosis
  visits: baseline                # later visits only give the annual change
  describe: [sex, APOE4, age, MMSE, ADAS11, LIMMTOTAL, LDELTOTAL, CDRSB]

  features:
    # Tables 2 to 4
    both: [both]
    volumes: [volumes]
    thickness: [thickness]
    # The baselines of Table 5
    hippocampus:
      columns: ["*-Hippocampus"]
      space: &plain_lda {embeddings: [none], classifiers: {lda: {shrinkage: 0}}}
    entorhinal: {columns: ["*_entorhinal_volume", "*_entorhinal_thickness"], space: *plain_lda}
    hippocampus and entorhinal:
      columns: ["*-Hippocampus", "*_entorhinal_volume", "*_entorhinal_thickness"]
      space: *plain_lda
    four scores: {columns: [ADAS11, LDELTOTAL, CDRSB, MMSE], space: *plain_lda}
    ADAS-Cog11: {columns: [ADAS11], space: *plain_lda}
    LDEL: {columns: [LDELTOTAL], space: *plain_lda}
    CDR: {columns: [CDRSB], space: *plain_lda}
    MMSE: {columns: [MMSE], space: *plain_lda}
    both by SVM:
      columns: [both]
      space:
        embeddings: [none]
        classifiers: {svm: {C: [0.001, 0.01]}, gaussian_svm: {C: 1}}
    both by PCA:
      columns: [both]
      space:
        embeddings: {pca: {dimensions: [2, 5, 10, 20]}}
        classifiers: {lda: {shrinkage: [0, 0.5]}}

tasks:
  - [CN, sMCI]
  - [CN, cMCI]
  - [CN, AD]
  - [sMCI, cMCI]
  - [sMCI, AD]
  - [cMCI, AD]

space:
  embeddings:
    none: {}
    lle: {neighbors: [10, 20, 40], dimensions: [2, 5, 10, 20]}
  classifiers:
    elastic_net: {C: [0.01, 0.1], l1_ratio: 0.5}
    svm: {C: [0.001, 0.01]}
    lda: {shrinkage: [0, 0.5]}

evaluation:
  outer: loo
  inner: loo
  threshold: otsu
  reference: {features: both, method: lle+lda}
  learning_curve: {shares: [0.5, 0.8], tasks: [[sMCI, cMCI]], features: [both]}
  # The paper's own protocol, to measure its optimism: one embedding of all subjects, unweighted
  # classes, and settings and threshold chosen on the scores that are reported.
  paper: {scores: selection, threshold: otsu, features: [volumes, thickness, both]}
