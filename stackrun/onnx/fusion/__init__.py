"""Fuse the similar operators of a traced graph, such as those of a model's folds, into few wide operators.

For one row, onnxruntime's time depends more on the number of operators than on their width. So `lifting` describes the
graph by its cells, which are the scalars of one row; selecting, joining and reshaping columns then need no operator.
`scheduling` drops the unused cells and writes similar `operations` together, on the matrices of `storage`.

Any other operator, such as those on the characters of texts, is kept. Values do not change, except for the rounding of
sums in matrix products and reductions.
"""
