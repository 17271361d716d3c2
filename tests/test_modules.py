"""What the modules that move data show of themselves."""

import pytest
import torch

import embmods

SETTINGS = {
    embmods.GroupedIndexSelect: {},
    embmods.GroupedIndexSelectCat: {},
    embmods.PermutePooledEmbeddings: {"embs_dims": [2, 1], "permute": [1, 1]},
    embmods.RegroupPooledEmbeddings: {
        "keys": [["a"]],
        "lengths": [[2]],
        "groups": [["a", "a"]],
        "out_dtype": torch.float16,
    },
    embmods.SliceScatter: {"starts": [[None, 1]], "ends": [[2, -1]], "dim": 1},
    embmods.TBEInputCombiner: {
        "input_layout": "offsets",
        "output_layout": "lengths",
        "include_last_offsets": [True, False],
        "batch_size": 4,
        "index_dtype": torch.int32,
        "allow_padding": False,
    },
}


@pytest.mark.parametrize("kind", SETTINGS)
def test_repr_shows_the_settings_and_there_is_no_state(kind):
    module = kind(**SETTINGS[kind])
    shown = ", ".join(f"{name}={value!r}" for name, value in SETTINGS[kind].items())
    assert repr(module) == f"{kind.__name__}({shown})"
    assert not module.state_dict()
