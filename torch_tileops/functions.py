"""`tileops.NAME` for the ops of every family, and nothing else."""

from .copies.functions import *
from .elementwise.functions import *
from .gemm.functions import *
from .layers.functions import *
from .reductions.functions import *
from .reductions.scans.functions import *
from .rowwise.functions import *
from .selection.functions import *
