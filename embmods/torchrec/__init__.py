"""embmods for TorchRec programs. Importing this package imports torchrec and fbgemm_gpu."""

from embmods.torchrec._accelerate import accelerate, replaced
from embmods.torchrec._combine import combine_jagged_tensors
from embmods.torchrec._regroup import regroup_keyed_tensors

__all__ = ["accelerate", "combine_jagged_tensors", "regroup_keyed_tensors", "replaced"]
