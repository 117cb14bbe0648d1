import pytest
import search
import torch

pytest.importorskip("mctx")


@pytest.mark.parametrize("model", ["plain", *search.NETWORKS])
def test_mctx_searches_each_network(model):
    bench = search.SearchBenchmark(
        model, action_count=3, root_count=2, device=torch.device("cpu"), fuse=False
    )
    _, policy, _ = bench.create_mctx_search(
        "gumbel", simulations=2
    )()  # which first checks the conversion
    assert policy.sum(1).tolist() == pytest.approx([1, 1])
