name: single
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
metric: accuracy
threshold: true
evaluation: cross_fit
base_models:
- {model: naive_bayes}
strategies: []
