"""The process that sizes the workers, so that gunicorn's master never loads llama.cpp or a GPU's driver.

It reads a list of ModelPlans from the file descriptor that it is given, and writes a Survey or a StartupError back.
"""

import logging
import os
import pickle
import sys

from workers.errors import StartupError
from workers.llama.devices import list_devices
from workers.llama.library import build_features
from workers.plan import ModelPlan, Survey
from workers.pool import hardware
from workers.sizing.placement import CPU_BUILD
from workers.sizing.planner import plan_workers


def survey(models: list[ModelPlan]) -> Survey:
    devices, free_host_bytes = list_devices(), hardware.free_host_bytes()
    wants_gpu = any(model.settings.gpus != ("none",) and model.settings.gpu_layers != 0 for model in models)
    is_unused = wants_gpu and not devices and hardware.has_nvidia_gpu()
    warnings = [f"This machine has a GPU, but {CPU_BUILD}"] * is_unused
    return Survey(build_features(), devices, free_host_bytes, plan_workers(models, devices, free_host_bytes), warnings)


if __name__ == "__main__":
    logging.disable()  # llama.cpp would repeat each warning for every trial; the workers log them once
    with open(int(sys.argv[1]), "r+b") as channel:
        result: Survey | StartupError
        try:
            result = survey(pickle.load(channel))
        except StartupError as error:
            result = error
        channel.seek(0)
        pickle.dump(result, channel)
    os._exit(0)  # backends' own threads need no tidying
