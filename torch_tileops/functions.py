"""`tileops.NAME` for the ops of every family."""

from .copies import functions as copies
from .copies.functions import *
from .elementwise import functions as elementwise
from .elementwise.functions import *
from .gemm import functions as gemm
from .gemm.functions import *
from .reductions import functions as reductions
from .reductions.functions import *
from .rowwise import functions as rowwise
from .rowwise.functions import *

__all__: list[str] = []
__all__ += copies.__all__
__all__ += elementwise.__all__
__all__ += gemm.__all__
__all__ += reductions.__all__
__all__ += rowwise.__all__
