import os
from collections.abc import Iterator
from pathlib import Path

import pytest
import torch

import symfuse
from symfuse.testing import prepare_shared_gpu

pytest.register_assert_rewrite("operators", "ranks", "routed")

from ranks import GpuRanks, Ranks  # noqa: E402

prepare_shared_gpu(8)
# Each rank is a thread already.
torch.set_num_threads(1)


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip("there is no GPU"))


@pytest.fixture(
    scope="session",
    params=[
        pytest.param(Ranks(3), id="cpu3"),
        *(pytest.param(size, id=f"gpu{size}", marks=pytest.mark.gpu) for size in (2, 4, 8)),
    ],
)
def ranks(request: pytest.FixtureRequest) -> Iterator[Ranks]:
    ranks = request.param if isinstance(request.param, Ranks) else GpuRanks(request.param)
    yield ranks
    ranks.close()


@pytest.fixture
def gpu_ranks(ranks: Ranks) -> Ranks:
    if not ranks.is_gpu:
        pytest.skip("simulated ranks have no streams, graphs or pools")
    return ranks


@pytest.fixture(scope="session")
def work_dir(tmp_path_factory: pytest.TempPathFactory) -> Path:
    return Path(os.environ.get("SYMFUSE_TEST_WORK_DIR") or tmp_path_factory.mktemp("kernels"))


@pytest.fixture(scope="session")
def kernels(work_dir: Path) -> symfuse.Kernels:
    """`SYMFUSE_TEST_KERNELS` names their folder on a machine that has no Rust."""
    if folder := os.environ.get("SYMFUSE_TEST_KERNELS"):
        return symfuse.Kernels(folder)
    archs: list[symfuse.Arch] | None = None if torch.cuda.is_available() else ["sm_90"]
    return symfuse.build(Path(__file__).parent / "kernels", archs=archs, work_dir=work_dir)
