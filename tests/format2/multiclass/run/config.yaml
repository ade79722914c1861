name: multiclass
seed: 0
dataset:
  path: /example/multiclass.csv
  target: y
  task: classification
  test_size: 0.2
  stratify: true
  id: key
  drop: [person, w]
folds: {count: 2, shuffle: true, stratify: true, repeats: 1}
preprocess: {encode: auto, scaler: auto, pairs: false, trend: auto}
refit: false
metric: cost
costs:
  maybe: {'no': 2.0, 'yes': 2.0}
  'no': {maybe: 1.0, 'yes': 1.0}
  'yes': {maybe: 1.0, 'no': 5.0}
threshold: true
evaluation: cross_fit
base_models:
- model: xgboost
  params: {n_estimators: 3, subsample: 0.8}
  seeds: 2
- {model: knn_weighted}
- model: extra_trees_full
  params: {n_estimators: 4}
  calibrate: true
- model: hist_gradient_boosting
  params: {max_iter: 3}
- {model: spline_linear}
meta_model: {model: log_pool}
strategies:
- {strategy: cv_stacking}
- {strategy: blending}
- {strategy: hard_voting}
- {strategy: soft_voting}
- {strategy: greedy}
- {strategy: nnls}
