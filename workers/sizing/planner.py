"""Plan every replica of every model against one ledger.

Each first gets its weights and a small cache, the smallest model first, so that none is crowded out. What is then left
of a device is divided equally among its replicas, and what one cannot use goes to the next.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from workers.errors import StartupError
from workers.plan import HOST, ON_CPU, Allocation, ContextShape, Device, ModelPlan, Offload, WorkerPlan, size_text
from workers.sizing import placement
from workers.sizing.fit import LEAST_CONTEXT, LONG_CONTEXT, Fitter
from workers.sizing.footprint import Footprint
from workers.sizing.ledger import Bytes, Ledger, margin

# Of the host's memory that is free once the weights are loaded:
_HOST_PART_FOR_CACHES, _HOST_PART_FOR_HOST_CACHES = 2, 4


@dataclass
class _Replica:
    fitter: Fitter
    number: int
    group: tuple[Device, ...]  # the GPUs that it may use
    offload: Offload
    shape: ContextShape

    @property
    def cost(self) -> Bytes:
        return self.fitter.cost(self.offload, self.shape)


def plan_workers(models: list[ModelPlan], devices: list[Device], free_host_bytes: int) -> list[WorkerPlan]:
    footprints = [Footprint(model) for model in models]
    if len(models) < 2 or len(devices) < 2:
        return placement.with_cores(_plan(footprints, devices, free_host_bytes))
    candidates = []
    with suppress(StartupError):
        candidates.append(_plan(footprints, devices, free_host_bytes))
    if not candidates or any(_shortfall(candidates[0], footprints)):
        try:
            candidates.append(_plan(footprints, devices, free_host_bytes, is_sparing=True))
        except StartupError:
            if not candidates:
                raise
    return placement.with_cores(min(candidates, key=lambda plans: _shortfall(plans, footprints)))


def _shortfall(plans: list[WorkerPlan], footprints: list[Footprint]) -> tuple[int, int]:
    """Layers that run on the CPU, and then the most tokens by which a context falls short of a long one."""
    by_name = {footprint.plan.name: footprint for footprint in footprints}
    pairs = [(plan.allocation, by_name[plan.name]) for plan in plans]
    return (
        sum(own.layers - got.offload.layers + len(got.offload.cpu_expert_layers) for got, own in pairs),
        max(0, *(min(own.context_length, LONG_CONTEXT) - got.context_length for got, own in pairs)),
    )


def _plan(
    footprints: list[Footprint], devices: list[Device], free_host_bytes: int, is_sparing: bool = False
) -> list[WorkerPlan]:
    """When sparing, only the largest model gets more than one replica unasked."""
    ledger = Ledger(devices, free_host_bytes)
    fitters = [Fitter(footprint, ledger) for footprint in footprints]
    by_size = sorted(fitters, key=_weights_bytes) if len(fitters) > 1 else fitters
    replicas: list[_Replica] = []
    for index, fitter in enumerate(by_size):
        replicas += _reserve(fitter, by_size[index + 1 :], devices, ledger, is_sparing)
    host_cache_bytes = _set_host_memory_aside(replicas, ledger)
    # Those on GPUs want little of the host, so they go first.
    growing = sorted((r for r in replicas if r.fitter.footprint.generates), key=lambda r: not r.offload.devices)
    for index, replica in enumerate(growing):
        own = replica.cost
        rivals = {place: sum(place in other.cost for other in growing[index:]) for place in own}
        allowance = {place: own[place] + max(ledger.left[place], 0) // rivals[place] for place in own}
        replica.offload, replica.shape = replica.fitter.grow(replica.offload, replica.shape, allowance)
        ledger.charge(own, -1)
        ledger.charge(replica.cost)
    replicas.sort(key=lambda replica: fitters.index(replica.fitter))
    idle = [device.id for device in devices if not any(device in replica.group for replica in replicas)]
    return [
        WorkerPlan(**vars(r.fitter.footprint.plan), replica=r.number, allocation=_allocation(r, host_cache_bytes, idle))
        for r in replicas
    ]


def _weights_bytes(fitter: Fitter) -> int:
    return fitter.footprint.usage(ON_CPU, fitter.footprint.shape(ON_CPU, 256))[HOST].weights


def _reserve(
    fitter: Fitter, later: list[Fitter], devices: list[Device], ledger: Ledger, is_sparing: bool
) -> list[_Replica]:
    settings = fitter.footprint.settings
    if not (groups := placement.named_gpus(settings, devices)):
        groups = _spread(fitter, devices, ledger)
        if is_sparing and later and not settings.replicas:
            groups = [max(groups, key=lambda group: min(ledger.left[device.id] for device in group))]
    count = settings.replicas or max(len(groups), len(settings.cpus))
    own = [groups[number % len(groups)] for number in range(count)]
    others = [
        group for each in later for group in placement.named_gpus(each.footprint.settings, devices) or [(*devices,)]
    ]
    replicas = []
    for number, group in enumerate(own):
        # One that cannot be whole on its GPUs takes only its share of them, and leaves the rest to those that follow.
        rivals = {device.id: sum(device in each for each in (*own[number:], *others)) for device in group}
        share = {place: left // rivals.get(place, 1) for place, left in ledger.left.items()}
        fit = fitter.fit_whole(group, LEAST_CONTEXT, ledger.left) or fitter.fit_somehow(group, share)
        replicas.append(_Replica(fitter, number, group, *fit))
        ledger.charge(replicas[-1].cost)
    return replicas


def _spread(fitter: Fitter, devices: list[Device], ledger: Ledger) -> list[tuple[Device, ...]]:
    """As many replicas as the GPUs can hold whole. GPUs that are left over join one that is spread anyway."""
    if len(devices) < 2:
        return [tuple(devices)]
    alone = [device for device in devices if fitter.fit_whole((device,), LONG_CONTEXT, ledger.left)]
    groups: list[tuple[Device, ...]] = [(device,) for device in alone]
    group: tuple[Device, ...] = ()
    for device in devices:
        if device not in alone and ledger.left[device.id] > 2 * margin(device):  # a full one would spoil its group
            group += (device,)
            if len(group) > 1 and fitter.fit_whole(group, LONG_CONTEXT, ledger.left):
                groups, group = [*groups, group], ()
    if len(groups) > len(alone):
        groups[-1] += group
    return groups or [group or tuple(devices)]


def _set_host_memory_aside(replicas: list[_Replica], ledger: Ledger) -> int:
    """Leave in the ledger what caches may grow by. Returns each replica's default for its host cache."""
    generating = [replica.fitter.footprint.settings for replica in replicas if replica.fitter.footprint.generates]
    asked = sum(settings.host_cache_mb or 0 for settings in generating) << 20
    if asked > (left := ledger.left[HOST]):
        raise StartupError(f"host_cache_mb comes to {size_text(asked)} in all, and only {size_text(left)} is free.")
    usages = [replica.fitter.footprint.usage(replica.offload, replica.shape)[HOST] for replica in replicas]
    taken = sum(usage.cache + usage.buffers for usage in usages)
    for_host_caches = min((left + taken) // _HOST_PART_FOR_HOST_CACHES, (left - asked) // 2)
    ledger.left[HOST] = min((left + taken) // _HOST_PART_FOR_CACHES - taken, left - asked - for_host_caches)
    return for_host_caches // max(len(generating), 1)


def _allocation(replica: _Replica, host_cache_bytes: int, idle_gpus: list[str]) -> Allocation:
    footprint, offload, shape = replica.fitter.footprint, replica.offload, replica.shape
    settings, kind = footprint.settings, footprint.kind
    length = min(footprint.context_length, shape.cache_tokens)
    if not footprint.generates:
        cache_tokens, running, host_cache_bytes = length, shape.sequences, 0
    else:
        cache_tokens = shape.cache_tokens * (1 if kind.shares_cells else shape.sequences)
        running = min(settings.max_running, shape.sequences - kind.spare_ids, shape.batch_tokens // 2)
        host_cache_bytes = host_cache_bytes if settings.host_cache_mb is None else settings.host_cache_mb << 20
    is_on_gpus = offload.layers == footprint.layers and not offload.cpu_expert_layers
    usage, notes = footprint.usage(offload, shape), tuple(_notes(replica, length, idle_gpus))
    return Allocation(offload, shape, length, cache_tokens, running, usage, host_cache_bytes, is_on_gpus, notes)


def _notes(replica: _Replica, length: int, idle_gpus: list[str]) -> Iterator[str]:
    footprint, offload = replica.fitter.footprint, replica.offload
    settings, trained, layers = footprint.settings, footprint.trained_context, footprint.layers - 1
    if len(offload.devices) > 1 and not settings.gpus:
        yield f"It is spread over {len(offload.devices)} GPUs, as one is too small for it and a long context."
    if idle_gpus and not (settings.gpus or settings.replicas or settings.gpu_layers == 0 or replica.number):
        yield f"Too little memory is free on {', '.join(idle_gpus)} for it to run there."
    if offload.cpu_expert_layers:
        yield f"To fit, the experts of {len(offload.cpu_expert_layers)} of its {layers} layers run on the CPU."
    if replica.group and offload.layers < footprint.layers and not settings.gpu_layers:
        moved = min(footprint.layers - offload.layers, layers)
        yield f"To fit, {moved} of its {layers} layers run on the CPU, which is slow."
    if length < min(LEAST_CONTEXT, trained) and not settings.context_length:
        cause = "cache_tokens allows" if settings.cache_tokens else "fits in memory"
        yield f"Its context is only {length} of the model's {trained} tokens, which is all that {cause}."
    if (settings.context_length or 0) > trained:
        outcome = "Replies may fall apart beyond that" if footprint.generates else "It is held to that"
        yield f"context_length is {settings.context_length}, but the model was trained on {trained} tokens. {outcome}."
