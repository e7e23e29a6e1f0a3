"""What is left of each device's memory, and of the host's, as workers are planned one after another."""

from collections.abc import Mapping

from workers.plan import HOST, Device, Usage

Bytes = dict[str, int]  # by device id, or HOST
_MOST_MARGIN_BYTES, _MARGIN_PART = 1 << 30, 12


class Ledger:
    def __init__(self, devices: list[Device], free_host_bytes: int) -> None:
        self.left: Bytes = {device.id: device.free_bytes for device in devices} | {HOST: free_host_bytes}
        self._devices = {device.id: device for device in devices}

    def cost(self, usage: Mapping[str, Usage]) -> Bytes:
        cost = {place: sum(sizes) for place, sizes in usage.items()}
        for device in [self._devices[place] for place in usage if place != HOST]:
            cost[device.id] += margin(device)
            cost[HOST] += cost[device.id] * device.is_integrated
        return cost

    def charge(self, cost: Bytes, times: int = 1) -> None:
        for place, size in cost.items():
            self.left[place] -= size * times


def margin(device: Device) -> int:
    """For what the driver and its libraries allocate in each worker's process."""
    return min(_MOST_MARGIN_BYTES, device.total_bytes // _MARGIN_PART)


def fill(cost: Bytes, allowance: Bytes) -> float:
    """Of the place that is fullest. Up to 1, it fits."""
    return max(size / max(allowance[place], 1) for place, size in cost.items())
