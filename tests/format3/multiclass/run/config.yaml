name: multiclass
seed: 0
dataset:
  path: /example/format3/multiclass/train.csv
  target: y
  task: classification
  test_size: 0.2
  stratify: true
  id: key
  drop: [person, w]
  texts: [note]
folds: {count: 2, shuffle: true, stratify: true, repeats: 1, group_duplicates: true}
preprocess: {encode: auto, scaler: auto, pairs: false, trend: auto}
refit: true
metric: accuracy
threshold: true
evaluation: cross_fit
base_models:
- model: knn
  preprocess: {pairs: true}
- model: decision_tree
  preprocess: {scaler: quantile, select: 12}
- model: random_forest
  params: {n_estimators: 6}
  preprocess:
    derive: [means, counts, crosses, differences, lists, calendar, shape, linear]
- model: extra_trees
  params: {n_estimators: 6}
  preprocess: {pairs: true}
- model: adaboost
  params: {n_estimators: 6}
  preprocess: {select: 12}
- model: bagging
  params: {n_estimators: 6}
  preprocess:
    derive: [means, counts, crosses, differences, lists, calendar, shape, linear]
- model: gradient_boosting
  params: {n_estimators: 6}
  preprocess: {pairs: true}
- model: hist_gradient_boosting
  params: {max_iter: 20}
  preprocess: {scaler: minmax, select: 12}
- model: svm
  params: {max_iter: 20}
  preprocess:
    derive: [means, counts, crosses, differences, lists, calendar, shape, linear]
- model: xgboost
  params: {n_estimators: 6}
  preprocess: {pairs: true}
- model: lightgbm
  params: {n_estimators: 6}
  preprocess: {scaler: robust, select: 12}
- model: catboost
  params: {iterations: 6}
  preprocess:
    derive: [means, counts, crosses, differences, lists, calendar, shape, linear]
- model: logistic_regression
  params: {max_iter: 20}
  preprocess: {pairs: true}
- model: logistic_regression_cv
  params: {max_iter: 20}
  preprocess: {scaler: quantile, select: 12}
- model: ridge
  params: {max_iter: 20}
  preprocess:
    derive: [means, counts, crosses, differences, lists, calendar, shape, linear]
- model: naive_bayes
  preprocess: {pairs: true}
- model: mlp
  params:
    max_iter: 20
    hidden_layer_sizes: [8]
  preprocess: {select: 12}
- model: gaussian_process
  params: {steps: 40}
  preprocess:
    derive: [means, counts, crosses, differences, lists, calendar, shape, linear]
- model: lightgbm_quick
  params: {n_estimators: 6}
  preprocess: {pairs: true}
- model: lightgbm_coarse
  params: {n_estimators: 6}
  preprocess: {scaler: minmax, select: 12}
- model: lightgbm_shallow
  params: {n_estimators: 6}
  preprocess:
    derive: [means, counts, crosses, differences, lists, calendar, shape, linear]
- model: lightgbm_random
  params: {n_estimators: 6}
  preprocess: {pairs: true}
- model: lightgbm_deep
  params: {n_estimators: 6}
  preprocess: {scaler: robust, select: 12}
- model: lightgbm_pairs
  params: {n_estimators: 6}
  preprocess:
    derive: [means, counts, crosses, differences, lists, calendar, shape, linear]
- model: lightgbm_wide
  params: {n_estimators: 6}
  preprocess: {pairs: true}
- model: lightgbm_steady
  params: {n_estimators: 6}
  preprocess: {scaler: quantile, select: 12}
- model: xgboost_slow
  params: {n_estimators: 6}
  preprocess:
    derive: [means, counts, crosses, differences, lists, calendar, shape, linear]
- model: extra_trees_full
  params: {n_estimators: 6}
  preprocess: {pairs: true}
- model: random_forest_smooth
  params: {n_estimators: 6}
  preprocess: {select: 12}
- model: knn_weighted
  preprocess:
    derive: [means, counts, crosses, differences, lists, calendar, shape, linear]
- model: svm_tight
  params: {max_iter: 20}
  preprocess: {pairs: true}
- model: spline_linear
  params: {max_iter: 20}
  preprocess: {scaler: minmax, select: 12}
- model: sparse_linear
  params: {max_iter: 20}
  preprocess:
    derive: [means, counts, crosses, differences, lists, calendar, shape, linear]
- model: net
  params:
    steps: 40
    layers: [8]
  preprocess: {pairs: true}
- model: net_periodic
  params:
    steps: 40
    layers: [8]
  preprocess: {scaler: robust, select: 12}
- model: net_wide
  params:
    steps: 40
    layers: [8]
  preprocess:
    derive: [means, counts, crosses, differences, lists, calendar, shape, linear]
- model: net_periodic_wide
  params:
    steps: 40
    layers: [8]
  preprocess: {pairs: true}
meta_model: {model: log_pool}
strategies:
- strategy: cv_stacking
  models: [ridge, lightgbm, xgboost, random_forest, net]
- strategy: naive_stacking
  models: [ridge, lightgbm, xgboost, random_forest, net]
- strategy: blending
  models: [ridge, lightgbm, xgboost, random_forest, net]
- strategy: hard_voting
  models: [ridge, lightgbm, xgboost, random_forest, net]
- strategy: soft_voting
  models: [ridge, lightgbm, xgboost, random_forest, net]
- strategy: greedy
  models: [ridge, lightgbm, xgboost, random_forest, net]
- strategy: nnls
  models: [ridge, lightgbm, xgboost, random_forest, net]
- strategy: shrunk_weights
  models: [ridge, lightgbm, xgboost, random_forest, net]
- strategy: log_pool
  models: [ridge, lightgbm, xgboost, random_forest, net]
- strategy: cv_stacking
  name: by_booster
  models: [ridge, lightgbm, xgboost, random_forest, net]
  meta_model:
    model: xgboost
    params: {n_estimators: 4}
  passthrough: true
