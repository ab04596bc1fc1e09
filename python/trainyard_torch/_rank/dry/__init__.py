"""What a dry run does otherwise than a run with values.

A tensor on a GPU keeps its values only if they are cheap, and were made from known ones. So tokens,
counters and pickled objects stay real, and weights and activations have only shapes.
"""
