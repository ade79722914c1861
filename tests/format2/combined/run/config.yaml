name: combined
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
- {name: included, run: /example/runs/2027-01-10_091534_single, result: naive_bayes}
- {model: decision_tree}
meta_model: {model: log_pool}
strategies:
- {strategy: cv_stacking}
- {strategy: blending}
- {strategy: hard_voting}
- {strategy: soft_voting}
- {strategy: greedy}
- {strategy: nnls}
