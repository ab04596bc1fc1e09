"""What computes on the CPU in place of libraries and kernels that need a real GPU.

`patches/stand_ins.py` has the table that puts these modules to work.
"""
