"""What this process tells its operator."""

import functools
import logging

logger = logging.getLogger(__package__)


@functools.lru_cache(maxsize=1024)
def warn_once(message: str) -> None:
    logger.warning(message)
