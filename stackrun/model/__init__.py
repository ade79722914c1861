"""What a run stores: fits, the forms that their estimators are reduced to, and ensembles.

Runs pickle these classes. Renaming one, or one of its fields, needs an entry in `runs.pickles.MIGRATIONS`.
"""
