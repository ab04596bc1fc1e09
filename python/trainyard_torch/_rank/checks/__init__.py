"""A rank's part in the checks on training. `_host/checks/` compares what they observe.

`patches/training.py` has the table that puts these modules to work.
"""
