"""One log format for every process."""

import logging


def configure_logging(level: str) -> None:
    logger = logging.getLogger("lastword")
    logger.handlers = [logging.StreamHandler()]
    logger.setLevel(level.upper())
    logger.propagate = False
