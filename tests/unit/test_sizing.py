"""Plans for real models' caches. Nothing is allocated, so the machine's size is the test's to choose."""

import pytest

from tests.support.random_models import REAL_CACHES, write_random_model
from workers.errors import StartupError
from workers.model_file import ModelFile
from workers.plan import HOST, Device, ModelPlan, Usage
from workers.settings import ModelSettings
from workers.sizing.ledger import Ledger
from workers.sizing.planner import plan_workers

GIB, MIB = 1 << 30, 1 << 20


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    folder = tmp_path_factory.mktemp("caches")
    files = {kind: write_random_model(folder / f"{kind}.gguf", kind, shape) for kind, shape in REAL_CACHES.items()}

    def allocations(kind, free_gib, **settings):
        model = ModelPlan(kind, ModelFile.open(files[kind]), ModelSettings(**settings))
        return [each.allocation for each in plan_workers([model], [], int(free_gib * GIB))]

    return allocations


@pytest.mark.parametrize(("kind", "running"), [("llama", 64), ("gemma3", 8), ("qwen35", 16)])
def test_half_of_the_free_memory_holds_a_long_context_and_many_requests(plan, kind, running):
    (allocation,) = plan(kind, 22)
    assert allocation.context_length >= 65_536
    assert allocation.max_running >= running
    assert 10 * GIB < sum(allocation.usage[HOST]) < 11.5 * GIB
    assert allocation.host_cache_bytes == pytest.approx(5.5 * GIB, rel=0.05)


def test_a_hybrids_places_grow_with_the_memory_unless_checkpoint_mb_bounds_its_states(plan):
    assert [plan("qwen35", gib)[0].max_running > 60 for gib in (22, 90)] == [False, True]
    assert plan("qwen35", 90, checkpoint_mb=1024)[0].shape.sequences == 1024 // 150
    with pytest.raises(StartupError, match="checkpoint_mb must be at least 300"):
        plan("qwen35", 90, checkpoint_mb=200)


def test_replicas_get_equal_parts(plan):
    first, second = plan("llama", 22, replicas=2)
    assert first.cache_tokens == pytest.approx(second.cache_tokens, rel=0.05)
    assert first.host_cache_bytes == second.host_cache_bytes < 3 * GIB


def test_a_squeezed_context_is_reported_and_one_that_was_asked_for_is_never_squeezed(plan):
    (allocation,) = plan("llama", 0.5)
    assert f"context is only {allocation.context_length} of the model's 131072" in allocation.notes[0]
    with pytest.raises(StartupError, match=r"does not fit.*Lower context_length"):
        plan("llama", 0.5, context_length=8192)


def test_a_model_with_learnt_positions_is_not_served_past_them(tmp_path):
    source = write_random_model(tmp_path / "m.gguf", "gpt2")
    with pytest.raises(StartupError, match="no position beyond 1024"):
        plan_workers([ModelPlan("m", ModelFile.open(source), ModelSettings(context_length=2048))], [], GIB)


def test_an_integrated_gpu_is_charged_to_the_host_too():
    devices = [Device("a", "", "CUDA", "0", 24 * GIB, 24 * GIB), Device("b", "", "CUDA", "1", 24 * GIB, 24 * GIB, True)]
    ledger, usage = Ledger(devices, 24 * GIB), Usage(weights=3 * GIB)
    assert ledger.cost({"a": usage, HOST: Usage(buffers=MIB)}) == {"a": 4 * GIB, HOST: MIB}
    assert ledger.cost({"b": usage, HOST: Usage(buffers=MIB)}) == {"b": 4 * GIB, HOST: 4 * GIB + MIB}
