"""Makes the files in this folder, which later versions must keep reading.

`python -m tests.stored.make` appends new operators to schemas.txt. It writes a model file only
where that is missing: an old file is the test, so add new ones beside it and never replace it.
"""

import io
import zipfile
from pathlib import Path

import torch
from torch import Tensor, nn

import embmods

FOLDER = Path(__file__).parent
SCHEMAS = FOLDER / "schemas.txt"
INPUTS = torch.tensor([[0, 1, 2], [3, 4, 5]]), torch.tensor([1, 0]), torch.tensor([-1.0, 1.0])


class AllModules(nn.Module):
    def __init__(self):
        super().__init__()
        self.select = embmods.GroupedIndexSelect()
        self.select_cat = embmods.GroupedIndexSelectCat()
        self.permute = embmods.PermutePooledEmbeddings([2, 1], [1, 0, 1])
        self.regroup = embmods.RegroupPooledEmbeddings([["a", "b"]], [[1, 2]], [["b", "a"]])
        self.slice = embmods.SliceScatter([[-1], [0]], [[None], [1]])
        self.combine = embmods.TBEInputCombiner("lengths", "offsets")
        self.default_rule = embmods.HistogramBinningCalibration(32, num_segments=1)
        self.fbgemm_rule = embmods.HistogramBinningCalibration(
            bin_boundaries=[0.5], bin_ctr_in_use_after=0, bin_ctr_weight_value=0.5
        )

    def forward(self, x: Tensor, rows: Tensor, logits: Tensor) -> dict[str, Tensor]:
        ids, offsets, _ = self.combine([rows[:1], rows[1:]], [rows, rows.flip(0)])
        return {
            "select": self.select([x], [rows])[0],
            "select_cat": self.select_cat([x, x], [rows, 1 - rows]),
            "permute": self.permute(x),
            "regroup": self.regroup([x])[0],
            "slice": self.slice([x, x]),
            "slice_out": self.slice([x, x + 1], torch.empty_like(x)),
            "ids": ids,
            "offsets": offsets,
            "default_rule": self.default_rule(logits, rows - 1),
            "fbgemm_rule": self.fbgemm_rule(logits),
        }


def trained():
    model = AllModules()
    logits = torch.tensor([-1.0, 1.0]).repeat(500)
    labels = torch.arange(1000) % 10 < torch.where(logits < 0, 2, 8)  # rates of 0.2 and 0.8
    model.default_rule.update(logits, labels, torch.arange(1000) // 500 - 1)
    model.fbgemm_rule.update(logits, labels)
    return model


def save_scripted(model, path):
    """Save without the debug records, which hold the paths of the machine that made them."""
    whole = io.BytesIO()
    torch.jit.save(torch.jit.script(model), whole)
    with zipfile.ZipFile(whole) as source, zipfile.ZipFile(path, "w") as target:
        for entry in source.infolist():
            if not entry.filename.endswith(".debug_pkl"):
                target.writestr(entry.filename, source.read(entry))


def full_name(schema):
    return f"{schema.name}.{schema.overload_name or 'default'}"


def registered_schemas():
    schemas = torch._C._jit_get_all_schemas()
    return {full_name(schema): schema for schema in schemas if schema.name.startswith("embmods::")}


def listed_schemas():
    return [torch._C.parse_schema(line) for line in SCHEMAS.read_text().splitlines()]


if __name__ == "__main__":
    with SCHEMAS.open("a") as file:
        listed = {str(schema) for schema in listed_schemas()}
        new = {str(schema) for schema in registered_schemas().values()} - listed
        file.writelines(f"{schema}\n" for schema in sorted(new))
    if not (FOLDER / "state_dict.pt").exists():
        torch.save(trained().state_dict(), FOLDER / "state_dict.pt")
    if not (FOLDER / "scripted.pt").exists():
        save_scripted(trained(), FOLDER / "scripted.pt")
    if not (FOLDER / "results.pt").exists():
        torch.save(trained()(*INPUTS), FOLDER / "results.pt")
