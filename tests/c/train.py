"""Usage: train.py LIBRARY_NAME finishes|exits-with-0|raises|raises-at-once MODEL_PATH

Finds the library as Multiverso's Python binding does, and trains in sync mode.
The second argument says how rank 1 ends. Rank 0 saves the model if it gets that far.
"""

import ctypes
import ctypes.util
import sys
from pathlib import Path

name, ending, model = sys.argv[1:]
found = ctypes.util.find_library(name)
assert found, f"find_library passed lib{name}.so over"
mv = ctypes.CDLL(found)

mv.MV_Init(ctypes.byref(ctypes.c_int(2)), (ctypes.c_char_p * 2)(b"", b"-sync=true"))
rank, workers = mv.MV_WorkerId(), mv.MV_NumWorkers()
if rank == 1 and ending == "raises-at-once":
    raise RuntimeError("the data cannot be read")

table, cell = ctypes.c_void_p(), ctypes.c_float()
mv.MV_NewArrayTable(1, ctypes.byref(table))
for step in range(10):
    if rank == 1 and step == 3:
        if ending == "raises":
            raise RuntimeError("a batch cannot be read")
        if ending == "exits-with-0":
            sys.exit(0)
    mv.MV_AddArrayTable(table, ctypes.byref(ctypes.c_float(1)), 1)
    mv.MV_GetArrayTable(table, ctypes.byref(cell), 1)

assert cell.value == 10 * workers - (0 if ending == "finishes" else 7)
if rank == 0:
    Path(model).write_text(str(cell.value))
    print("saved")
mv.MV_ShutDown()
