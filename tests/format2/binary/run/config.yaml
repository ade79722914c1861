name: binary
seed: 0
dataset:
  path: /example/binary.csv
  target: y
  task: classification
  test_size: 0.2
  stratify: true
  id: key
  drop: [person]
  weight: w
folds: {count: 2, shuffle: true, stratify: true, repeats: 1}
preprocess: {encode: auto, scaler: auto, pairs: false, trend: auto}
refit: false
metric: f1
threshold: true
evaluation: cross_fit
base_models:
- model: lightgbm_wide
  params: {n_estimators: 8}
  preprocess:
    derive: [means, counts, crosses, differences, lists, calendar, shape, linear]
- model: lightgbm_pairs
  params: {n_estimators: 5}
- model: catboost
  params: {depth: 3, n_estimators: 5}
- {model: sparse_linear}
- model: net_periodic
  params:
    layers: [8]
    steps: 50
- {model: svm_tight}
meta_model: {model: log_pool}
strategies:
- {strategy: cv_stacking}
- {strategy: hard_voting}
- {strategy: soft_voting}
- {strategy: rank_averaging}
- {strategy: greedy}
- strategy: blending
  name: on_labels
  meta_model: {model: logistic_regression}
  stack_on: labels
