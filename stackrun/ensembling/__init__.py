"""Turn stored predictions into results: cross-fitting, strategies and decision rules."""
