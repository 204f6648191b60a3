"""Type aliases for the arrays of this package."""

import numpy as np
from numpy.typing import NDArray

FloatArray = NDArray[np.float64]
IntArray = NDArray[np.int64]
Int32Array = NDArray[np.int32]  # row indices, in arrays with one entry per pair of rows
BoolArray = NDArray[np.bool_]
