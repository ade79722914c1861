name: binary
seed: 0
dataset:
  path: /example/format3/binary/train.csv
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
  preprocess:
    derive: [means, counts, crosses, differences, lists, calendar, shape, linear]
- model: decision_tree
  preprocess: {pairs: true}
- model: random_forest
  params: {n_estimators: 6}
  preprocess: {scaler: robust, select: 12}
- model: extra_trees
  params: {n_estimators: 6}
  preprocess:
    derive: [means, counts, crosses, differences, lists, calendar, shape, linear]
- model: adaboost
  params: {n_estimators: 6}
  preprocess: {pairs: true}
- model: bagging
  params: {n_estimators: 6}
  preprocess: {scaler: quantile, select: 12}
- model: gradient_boosting
  params: {n_estimators: 6}
  preprocess:
    derive: [means, counts, crosses, differences, lists, calendar, shape, linear]
- model: hist_gradient_boosting
  params: {max_iter: 20}
  preprocess: {pairs: true}
- model: svm
  params: {max_iter: 20}
  preprocess: {select: 12}
- model: xgboost
  params: {n_estimators: 6}
  preprocess:
    derive: [means, counts, crosses, differences, lists, calendar, shape, linear]
- model: lightgbm
  params: {n_estimators: 6}
  preprocess: {pairs: true}
- model: catboost
  params: {iterations: 6}
  preprocess: {scaler: minmax, select: 12}
- model: logistic_regression
  params: {max_iter: 20}
  preprocess:
    derive: [means, counts, crosses, differences, lists, calendar, shape, linear]
- model: logistic_regression_cv
  params: {max_iter: 20}
  preprocess: {pairs: true}
- model: ridge
  params: {max_iter: 20}
  preprocess: {scaler: robust, select: 12}
- model: naive_bayes
  preprocess:
    derive: [means, counts, crosses, differences, lists, calendar, shape, linear]
- model: mlp
  params:
    max_iter: 20
    hidden_layer_sizes: [8]
  preprocess: {pairs: true}
- model: gaussian_process
  params: {steps: 40}
  preprocess: {scaler: quantile, select: 12}
- model: lightgbm_quick
  params: {n_estimators: 6}
  preprocess:
    derive: [means, counts, crosses, differences, lists, calendar, shape, linear]
- model: lightgbm_coarse
  params: {n_estimators: 6}
  preprocess: {pairs: true}
- model: lightgbm_shallow
  params: {n_estimators: 6}
  preprocess: {select: 12}
- model: lightgbm_random
  params: {n_estimators: 6}
  preprocess:
    derive: [means, counts, crosses, differences, lists, calendar, shape, linear]
- model: lightgbm_deep
  params: {n_estimators: 6}
  preprocess: {pairs: true}
- model: lightgbm_pairs
  params: {n_estimators: 6}
  preprocess: {scaler: minmax, select: 12}
- model: lightgbm_wide
  params: {n_estimators: 6}
  preprocess:
    derive: [means, counts, crosses, differences, lists, calendar, shape, linear]
- model: lightgbm_steady
  params: {n_estimators: 6}
  preprocess: {pairs: true}
- model: xgboost_slow
  params: {n_estimators: 6}
  preprocess: {scaler: robust, select: 12}
- model: extra_trees_full
  params: {n_estimators: 6}
  preprocess:
    derive: [means, counts, crosses, differences, lists, calendar, shape, linear]
- model: random_forest_smooth
  params: {n_estimators: 6}
  preprocess: {pairs: true}
- model: knn_weighted
  preprocess: {scaler: quantile, select: 12}
- model: svm_tight
  params: {max_iter: 20}
  preprocess:
    derive: [means, counts, crosses, differences, lists, calendar, shape, linear]
- model: spline_linear
  params: {max_iter: 20}
  preprocess: {pairs: true}
- model: sparse_linear
  params: {max_iter: 20}
  preprocess: {select: 12}
- model: net
  params:
    steps: 40
    layers: [8]
  preprocess:
    derive: [means, counts, crosses, differences, lists, calendar, shape, linear]
- model: net_periodic
  params:
    steps: 40
    layers: [8]
  preprocess: {pairs: true}
- model: net_wide
  params:
    steps: 40
    layers: [8]
  preprocess: {scaler: minmax, select: 12}
- model: net_periodic_wide
  params:
    steps: 40
    layers: [8]
  preprocess:
    derive: [means, counts, crosses, differences, lists, calendar, shape, linear]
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
- strategy: rank_averaging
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
