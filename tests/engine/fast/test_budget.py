import pytest
import torch

from tomlens.engine.runners.batching import is_out_of_memory

DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]


@pytest.mark.parametrize("device", DEVICES)
def test_a_failed_allocation_is_told_from_other_errors(device):
    with pytest.raises(RuntimeError) as too_large:
        torch.empty(2**60, dtype=torch.uint8, device=device)
    with pytest.raises(RuntimeError) as misshapen:
        torch.ones(2, device=device) @ torch.ones(3, device=device)
    assert is_out_of_memory(too_large.value)
    assert not is_out_of_memory(misshapen.value)
