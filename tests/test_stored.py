"""Models that were stored by an earlier version keep opening, and give the same results."""

import pytest
import torch
from stored.make import FOLDER, INPUTS, AllModules, full_name, listed_schemas, registered_schemas

KNOWN = {
    "select": [[3, 4, 5], [0, 1, 2]],
    "select_cat": [[3, 4, 5, 0, 1, 2], [0, 1, 2, 3, 4, 5]],
    "permute": [[2, 0, 1, 2], [5, 3, 4, 5]],
    "regroup": [[1, 2, 0], [4, 5, 3]],
    "slice": [[3, 4, 5], [0, 1, 2]],
    "slice_out": [[3, 4, 5], [1, 2, 3]],
    "ids": [1, 0],
    "offsets": [0, 1, 1, 1, 2],
    "fbgemm_rule": [(0.2 + 0.268941) / 2, (0.8 + 0.731059) / 2],  # half rate, half sigmoid
}


def from_state_dict():
    model = AllModules()
    model.load_state_dict(torch.load(FOLDER / "state_dict.pt"))
    return model


def from_script():
    return torch.jit.load(FOLDER / "scripted.pt")


@pytest.mark.parametrize("load", [from_state_dict, from_script])
def test_stored_model_gives_the_known_values(load):
    results = load()(*INPUTS)
    torch.testing.assert_close(results, torch.load(FOLDER / "results.pt"))
    # The fit has no closed form, but lies near the rates that it saw.
    assert results.pop("default_rule").tolist() == pytest.approx([0.2, 0.8], abs=0.02)
    torch.testing.assert_close(results, {name: torch.tensor(x) for name, x in KNOWN.items()})


def test_schemas_stay_backward_compatible():
    registered = registered_schemas()
    for old in listed_schemas():
        new = registered.get(full_name(old))
        assert new is not None, f"stored models call {old}, which is gone"
        assert new.is_backward_compatible_with(old), f"stored models call {old}, which is now {new}"


def test_every_schema_is_listed():
    unlisted = set(map(str, registered_schemas().values())) - set(map(str, listed_schemas()))
    assert not unlisted, "run `python -m tests.stored.make` to add them to tests/stored/schemas.txt"
