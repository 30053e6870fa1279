"""One small rule for each cause. `rules.py` has their order, and `diagnosis.py` makes the incident."""
