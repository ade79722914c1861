name: forecast
seed: 0
dataset:
  path: /example/regression.csv
  target: y
  task: regression
  test_size: 0.2
  stratify: true
  id: key
  drop: [person, w]
  time: day
folds: {count: 2, shuffle: true, stratify: true, repeats: 1}
preprocess: {encode: auto, scaler: auto, pairs: false, trend: auto}
refit: false
metric: rmse
threshold: true
evaluation: cross_fit
base_models:
- model: lightgbm_steady
  params: {n_estimators: 8}
  preprocess:
    derive: [means, counts, crosses, differences, lists, calendar, shape, linear]
- {model: ridge, half_life: 100.0}
meta_model: {model: shrunk_weights}
strategies:
- {strategy: cv_stacking}
- {strategy: blending}
- {strategy: soft_voting}
- {strategy: greedy}
- {strategy: nnls}
