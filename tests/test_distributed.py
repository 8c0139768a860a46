"""Two ranks under torchrun, with gloo on loopback and one cold cache."""

import socket
import sys

import pytest
import torch
from process_support import run

if not torch.distributed.is_available():
    pytest.skip("this torch has no torch.distributed", allow_module_level=True)

import distributed_worker


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("ranks")


@pytest.fixture(scope="module")
def ranks(folder):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    run(
        *(sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"),
        *("--master-addr=127.0.0.1", f"--master-port={port}", "--local-addr=127.0.0.1"),
        *(distributed_worker.__file__, folder),
        GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo",
        SUBGRAPH_LOWER_CACHE_DIR=folder / "cache",
    )
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


@pytest.mark.parametrize("part", ["under_ddp", "under_fsdp2"])
def test_training_reaches_the_weights_of_one_eager_process(part, ranks):
    model = distributed_worker.new_model()
    want = distributed_worker.train(model, model)
    assert not any(map(torch.allclose, want, distributed_worker.new_model().parameters()))
    for found in ranks:
        weights, counters = found[part]
        torch.testing.assert_close(weights, want, rtol=1e-4, atol=1e-5)
        assert counters["kernels"] >= 4  # A scan and an attention, forward and backward.


def test_each_library_is_built_by_one_rank(ranks, folder):
    total = lambda name: sum(each.get(name, 0) for found in ranks for _, each in found.values())
    assert total("cache_misses") == len(list((folder / "cache").rglob("[!.]*.so"))) > 0
    assert total("cache_hits") > 0


def test_collectives_keep_their_order(ranks):
    for found in ranks:
        results, counters = found["with_collectives"]
        torch.testing.assert_close(results["got"], results["want"], rtol=0, atol=0)
        assert counters["kernels"] > 0
