-- Usage: luajit matrix.lua LIBRARY WORKERS
-- Loads the matrix-table functions by name, as Multiverso's Lua binding does.
local ffi = require("ffi")

ffi.cdef([[
typedef void *TableHandler;
void MV_Init(int *, char *[]);
void MV_ShutDown();
void MV_Barrier();
int MV_NumWorkers();
int MV_WorkerId();
void MV_NewMatrixTable(int, int, TableHandler *);
void MV_GetMatrixTableAll(TableHandler, float *, int);
void MV_AddMatrixTableAll(TableHandler, float *, int);
void MV_AddAsyncMatrixTableAll(TableHandler, float *, int);
void MV_GetMatrixTableByRows(TableHandler, float *, int, int[], int);
void MV_AddMatrixTableByRows(TableHandler, float *, int, int[], int);
void MV_AddAsyncMatrixTableByRows(TableHandler, float *, int, int[], int);
]])
local mv, workers = ffi.load(arg[1], true), tonumber(arg[2])

local function array(type, values)
  return ffi.new(type .. "[?]", #values, values), #values
end

local function expect(found, each)
  for i, value in ipairs(each) do
    assert(found[i - 1] == value * workers, ("element %d is %g"):format(i - 1, found[i - 1]))
  end
end

mv.MV_Init(ffi.new("int[1]", 0), nil)
assert(mv.MV_NumWorkers() == workers)
local out = ffi.new("TableHandler[1]")
mv.MV_NewMatrixTable(4, 2, out)
local matrix = out[0]

local all, some = array("float", { 1, 2, 3, 4, 5, 6, 7, 8 }), array("float", { 10, 20, 30, 40 })
mv.MV_AddMatrixTableAll(matrix, all, 8)
mv.MV_AddAsyncMatrixTableAll(matrix, all, 8)
mv.MV_AddMatrixTableByRows(matrix, some, 4, array("int", { 3, 0 }))
mv.MV_AddAsyncMatrixTableByRows(matrix, some, 4, array("int", { 1, 1 }))
mv.MV_Barrier()

mv.MV_GetMatrixTableAll(matrix, all, 8)
expect(all, { 32, 44, 46, 68, 10, 12, 24, 36 })
mv.MV_GetMatrixTableByRows(matrix, some, 4, array("int", { 3, 1 }))
expect(some, { 24, 36, 46, 68 })
if mv.MV_WorkerId() == 0 then print("the matrix is right") end
mv.MV_ShutDown()
