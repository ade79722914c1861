name: regression
seed: 0
dataset:
  path: /example/format3/regression/train.csv
  target: y
  task: regression
  test_size: 0.2
  stratify: true
  id: key
  drop: [person, w]
  texts: [note]
folds: {count: 2, shuffle: true, stratify: true, repeats: 1, group_duplicates: true}
preprocess: {encode: auto, scaler: auto, pairs: false, trend: auto}
refit: true
metric: rmse
threshold: true
evaluation: cross_fit
base_models:
- model: knn
  preprocess: {select: 12}
- model: decision_tree
  preprocess:
    derive: [means, counts, crosses, differences, lists, calendar, shape, linear]
- model: random_forest
  params: {n_estimators: 6}
  preprocess: {pairs: true}
- model: extra_trees
  params: {n_estimators: 6}
  preprocess: {scaler: minmax, select: 12}
- model: adaboost
  params: {n_estimators: 6}
  preprocess:
    derive: [means, counts, crosses, differences, lists, calendar, shape, linear]
- model: bagging
  params: {n_estimators: 6}
  preprocess: {pairs: true}
- model: gradient_boosting
  params: {n_estimators: 6}
  preprocess: {scaler: robust, select: 12}
- model: hist_gradient_boosting
  params: {max_iter: 20}
  preprocess:
    derive: [means, counts, crosses, differences, lists, calendar, shape, linear]
- model: svm
  params: {max_iter: 20}
  preprocess: {pairs: true}
- model: xgboost
  params: {n_estimators: 6}
  preprocess: {scaler: quantile, select: 12}
- model: lightgbm
  params: {n_estimators: 6}
  preprocess:
    derive: [means, counts, crosses, differences, lists, calendar, shape, linear]
- model: catboost
  params: {iterations: 6}
  preprocess: {pairs: true}
- model: ridge
  params: {max_iter: 20}
  preprocess: {select: 12}
- model: linear_regression
  preprocess:
    derive: [means, counts, crosses, differences, lists, calendar, shape, linear]
- model: lasso
  params: {max_iter: 20}
  preprocess: {pairs: true}
- model: elastic_net
  params: {max_iter: 20}
  preprocess: {scaler: minmax, select: 12}
- model: mlp
  params:
    max_iter: 20
    hidden_layer_sizes: [8]
  preprocess:
    derive: [means, counts, crosses, differences, lists, calendar, shape, linear]
- model: gaussian_process
  params: {steps: 40}
  preprocess: {pairs: true}
- model: lightgbm_quick
  params: {n_estimators: 6}
  preprocess: {scaler: robust, select: 12}
- model: lightgbm_coarse
  params: {n_estimators: 6}
  preprocess:
    derive: [means, counts, crosses, differences, lists, calendar, shape, linear]
- model: lightgbm_shallow
  params: {n_estimators: 6}
  preprocess: {pairs: true}
- model: lightgbm_random
  params: {n_estimators: 6}
  preprocess: {scaler: quantile, select: 12}
- model: lightgbm_deep
  params: {n_estimators: 6}
  preprocess:
    derive: [means, counts, crosses, differences, lists, calendar, shape, linear]
- model: lightgbm_pairs
  params: {n_estimators: 6}
  preprocess: {pairs: true}
- model: lightgbm_wide
  params: {n_estimators: 6}
  preprocess: {select: 12}
- model: lightgbm_steady
  params: {n_estimators: 6}
  preprocess:
    derive: [means, counts, crosses, differences, lists, calendar, shape, linear]
- model: xgboost_slow
  params: {n_estimators: 6}
  preprocess: {pairs: true}
- model: extra_trees_full
  params: {n_estimators: 6}
  preprocess: {scaler: minmax, select: 12}
- model: random_forest_smooth
  params: {n_estimators: 6}
  preprocess:
    derive: [means, counts, crosses, differences, lists, calendar, shape, linear]
- model: knn_weighted
  preprocess: {pairs: true}
- model: svm_tight
  params: {max_iter: 20}
  preprocess: {scaler: robust, select: 12}
- model: spline_linear
  params: {max_iter: 20}
  preprocess:
    derive: [means, counts, crosses, differences, lists, calendar, shape, linear]
- model: sparse_linear
  params: {max_iter: 20}
  preprocess: {pairs: true}
- model: net
  params:
    steps: 40
    layers: [8]
  preprocess: {scaler: quantile, select: 12}
- model: net_periodic
  params:
    steps: 40
    layers: [8]
  preprocess:
    derive: [means, counts, crosses, differences, lists, calendar, shape, linear]
- model: net_wide
  params:
    steps: 40
    layers: [8]
  preprocess: {pairs: true}
- model: net_periodic_wide
  params:
    steps: 40
    layers: [8]
  preprocess: {select: 12}
meta_model: {model: linear_pool}
strategies:
- strategy: cv_stacking
  models: [ridge, lightgbm, xgboost, random_forest, net]
- strategy: naive_stacking
  models: [ridge, lightgbm, xgboost, random_forest, net]
- strategy: blending
  models: [ridge, lightgbm, xgboost, random_forest, net]
- strategy: soft_voting
  models: [ridge, lightgbm, xgboost, random_forest, net]
- strategy: greedy
  models: [ridge, lightgbm, xgboost, random_forest, net]
- strategy: nnls
  models: [ridge, lightgbm, xgboost, random_forest, net]
- strategy: shrunk_weights
  models: [ridge, lightgbm, xgboost, random_forest, net]
- strategy: linear_pool
  models: [ridge, lightgbm, xgboost, random_forest, net]
- strategy: cv_stacking
  name: by_booster
  models: [ridge, lightgbm, xgboost, random_forest, net]
  meta_model:
    model: xgboost
    params: {n_estimators: 4}
  passthrough: true
