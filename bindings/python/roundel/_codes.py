"""The numbers of `roundel.h`."""

ALLREDUCE, ALLGATHER, BROADCAST, ALLTOALL, REDUCESCATTER, BARRIER, SEND, RECV = range(8)

Average = 0
Sum = 1
Adasum = 2
Min = 3
Max = 4
Product = 5

DTYPE_NAMES = (
    "bool",
    "int8",
    "uint8",
    "int16",
    "uint16",
    "int32",
    "uint32",
    "int64",
    "uint64",
    "float16",
    "bfloat16",
    "float32",
    "float64",
    "complex64",
    "complex128",
)
UINT8 = DTYPE_NAMES.index("uint8")
INT64 = DTYPE_NAMES.index("int64")

VALUE_INTEGER, VALUE_BYTES, VALUE_TEXT, VALUE_ARRAY = range(4)
