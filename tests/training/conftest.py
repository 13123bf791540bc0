import pytest
import torch


@pytest.fixture(scope="module")
def single_thread():
    """Use one thread, as the jobs in subprocesses do, so that the results are bit-identical."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(thread_count)
