import pytest
import torch


@pytest.fixture(autouse=True)
def one_thread():
    """The tensors are small, and on a busy machine threads wait for each other at every step."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
