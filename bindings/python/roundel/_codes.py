"""The constants of `roundel.h`, as the extension module exports them."""

from roundel._native import ALLGATHER as ALLGATHER
from roundel._native import ALLREDUCE as ALLREDUCE
from roundel._native import ALLTOALL as ALLTOALL
from roundel._native import BARRIER as BARRIER
from roundel._native import BROADCAST as BROADCAST
from roundel._native import DTYPE_NAMES as DTYPE_NAMES
from roundel._native import INT64 as INT64
from roundel._native import RECV as RECV
from roundel._native import REDUCESCATTER as REDUCESCATTER
from roundel._native import SEND as SEND
from roundel._native import UINT8 as UINT8
from roundel._native import VALUE_ARRAY as VALUE_ARRAY
from roundel._native import VALUE_BYTES as VALUE_BYTES
from roundel._native import VALUE_INTEGER as VALUE_INTEGER
from roundel._native import VALUE_TEXT as VALUE_TEXT
from roundel._native import Adasum as Adasum
from roundel._native import Average as Average
from roundel._native import Max as Max
from roundel._native import Min as Min
from roundel._native import Product as Product
from roundel._native import Sum as Sum
