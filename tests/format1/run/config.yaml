name: format1
seed: 0
dataset: {target: y, task: classification, test_size: 0.2, stratify: true}
folds: {count: 2, shuffle: true, stratify: true, repeats: 1}
preprocess: {encode: auto, scaler: auto, pairs: false}
refit: true
metric: f1
threshold: true
evaluation: cross_fit
base_models:
- model: lightgbm_pairs
  params: {n_estimators: 2, min_child_samples: 3}
- {model: ridge}
- model: net
  params:
    layers: [4]
    steps: 100
    frequencies: 2
strategies:
- strategy: cv_stacking
  meta_model: {model: log_pool}
- {strategy: hard_voting}
- {strategy: rank_averaging}
- strategy: cv_stacking
  name: on_labels
  meta_model: {model: logistic_regression}
  stack_on: labels
