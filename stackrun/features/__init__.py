"""Preprocessing that is fitted inside each fold. `base.py` describes the protocol of a feature kind."""
