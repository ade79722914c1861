name: regression
seed: 0
dataset:
  path: /example/regression.csv
  target: y
  task: regression
  test_size: 0.2
  stratify: true
  id: key
  drop: [w]
  group: person
features: [user_code.add_ratio]
folds: {count: 2, shuffle: true, stratify: true, repeats: 1}
preprocess: {encode: auto, scaler: auto, pairs: false, trend: auto}
refit: false
metric: user_code.median_error
threshold: true
evaluation: cross_fit
base_models:
- {model: user_code.OffsetRidge}
- model: user_code.make_frame_pipeline
  name: pipeline
  preprocess: {encode: frame}
- model: lightgbm_random
  params: {n_estimators: 8}
  target_transform: log
- model: decision_tree
  name: decision_tree_1
  params: {max_depth: 2}
  preprocess:
    scaler: robust
    select: 8
    steps:
    - {transformer: sklearn.decomposition.PCA}
- model: decision_tree
  name: decision_tree_2
  params: {max_depth: 4}
  preprocess:
    scaler: robust
    select: 8
    steps:
    - {transformer: sklearn.decomposition.PCA}
meta_model: {model: linear_pool}
strategies:
- {strategy: cv_stacking}
- {strategy: blending}
- {strategy: soft_voting}
- {strategy: greedy}
- {strategy: nnls}
