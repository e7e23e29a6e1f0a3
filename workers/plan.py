"""What is decided for a worker before it loads: its devices, what goes on each, and the size of its cache."""

from dataclasses import dataclass, field
from typing import NamedTuple

from workers.model_file import ModelFile
from workers.settings import ModelSettings

HOST = "host"  # stands beside the devices' ids, for the machine's own memory
# Each of these backends can hide devices from a process, so that it takes no memory on them.
VISIBILITY_VARIABLES = {"CUDA": "CUDA_VISIBLE_DEVICES", "ROCm": "HIP_VISIBLE_DEVICES"}
DEVICE_ORDER = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}  # so that indices are those that nvidia-smi shows


@dataclass(frozen=True)
class Device:
    """A GPU, as ggml reports it."""

    id: str  # NVIDIA's UUID where there is one, and otherwise ggml's name
    description: str
    backend: str
    selector: str  # its entry in the backend's visibility variable, or else ggml's name
    free_bytes: int
    total_bytes: int
    is_integrated: bool = False  # its memory is the host's


@dataclass(frozen=True)
class Offload:
    """Where the weights go."""

    devices: tuple[Device, ...] = ()
    layers: int = 0  # the last so many are on the devices; the output counts as one
    shares: tuple[float, ...] = ()  # of those layers, for each device
    cpu_expert_layers: tuple[int, ...] = ()  # these layers' experts stay on the CPU
    split_mode: str = "layer"


ON_CPU = Offload()


@dataclass(frozen=True)
class ContextShape:
    cache_tokens: int
    sequences: int  # llama.cpp's ids, for running and cached sequences together
    batch_tokens: int
    outputs: int  # the most rows of logits in a step
    cache_type: str = "f16"


class Usage(NamedTuple):
    """Bytes on one device."""

    weights: int = 0
    cache: int = 0
    buffers: int = 0  # a step's working memory, its masks and its outputs


@dataclass(frozen=True)
class Allocation:
    offload: Offload
    shape: ContextShape
    context_length: int
    cache_tokens: int
    max_running: int
    usage: dict[str, Usage] = field(default_factory=dict)
    host_cache_bytes: int = 0
    is_on_gpus: bool = False  # all of it, so that the CPU only feeds them
    notes: tuple[str, ...] = ()  # what the operator must be told


@dataclass(frozen=True)
class ModelPlan:
    """A model to serve, before it has replicas."""

    name: str
    file: ModelFile
    settings: ModelSettings
    freeze_timeout: float = 60.0
    log_level: str = "info"


@dataclass(frozen=True, kw_only=True)
class WorkerPlan(ModelPlan):
    """One replica. A worker that replaces another gets the same plan."""

    allocation: Allocation
    replica: int = 0
    threads: int = 1
    cores: tuple[int, ...] = ()

    @property
    def label(self) -> str:
        return f"{self.name}#{self.replica}"

    @property
    def gpus(self) -> tuple[str, ...]:
        return tuple(device.id for device in self.allocation.offload.devices)

    @property
    def summary(self) -> str:
        cpu = [] if self.allocation.is_on_gpus else [f"{self.threads} CPU thread{'s' * (self.threads > 1)}"]
        where, allocation = " and ".join([*self.gpus, *cpu]), self.allocation
        return f"{where}, with a context of {allocation.context_length} tokens, for {allocation.max_running} at once"

    @property
    def visibility(self) -> dict[str, str]:
        """The variables that leave a worker only its own devices."""
        devices = self.allocation.offload.devices
        own = {backend: [d.selector for d in devices if d.backend == backend] for backend in VISIBILITY_VARIABLES}
        return DEVICE_ORDER | {variable: ",".join(own[backend]) for backend, variable in VISIBILITY_VARIABLES.items()}

    def shares_device_with(self, other: "WorkerPlan") -> bool:
        return bool(set(self.gpus) & set(other.gpus)) or not (self.gpus or other.gpus)


@dataclass(frozen=True)
class Survey:
    """The machine as llama.cpp sees it, and what is to run on it."""

    build_features: str
    devices: list[Device]
    free_host_bytes: int
    plans: list[WorkerPlan]
    warnings: list[str]


def size_text(size_bytes: float) -> str:
    unit, name = next((each for each in ((40, "TiB"), (30, "GiB")) if size_bytes >= 1 << each[0]), (20, "MiB"))
    return f"{size_bytes / (1 << unit):.1f} {name}"
