"""One training step through the four core modules, checked against plain PyTorch."""

import torch
from torch.nn import functional as F

import embmods

table = torch.randn(10, 6, requires_grad=True)
ids, lengths = torch.tensor([1, 4, 4, 9]), torch.tensor([3, 1])
rows, labels = torch.tensor([0, 1, 1, 0]), torch.tensor([1.0, 0.0, 1.0, 1.0])

all_ids, offsets, _ = embmods.TBEInputCombiner("lengths", "offsets")([ids], [lengths])
pooled = F.embedding_bag(all_ids, table, offsets, include_last_offset=True)
(examples,) = embmods.GroupedIndexSelect()([pooled], [rows])
logits = torch.jit.script(embmods.PermutePooledEmbeddings([4, 2], [1, 0, 1]))(examples).sum(1)
F.binary_cross_entropy_with_logits(logits, labels).backward()

plain = torch.stack([table[ids[:3]].mean(0), table[9]])[rows]
loss = F.binary_cross_entropy_with_logits(plain.sum(1) + plain[:, 4:].sum(1), labels)
torch.testing.assert_close(table.grad, torch.autograd.grad(loss, table)[0])
torch.optim.SGD([table], lr=0.1).step()

calibration = embmods.HistogramBinningCalibration(1, bin_ctr_in_use_after=0, bin_ctr_weight_value=1)
calibration.update(logits, labels)
torch.testing.assert_close(calibration(logits), labels.mean().expand(4))
assert "of embmods" in torch.ops.embmods.slice_scatter.op.__doc__, "the binding is not in use"
print(f"trained with torch {torch.__version__} and {embmods.library_path()}")
