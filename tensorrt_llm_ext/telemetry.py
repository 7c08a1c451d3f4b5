"""What this process tells its operator: event counts, and warnings that are said once."""

import functools
import logging
from collections import Counter

logger = logging.getLogger(__package__)

#: Events in this process, by name.
counts: Counter[str] = Counter()


@functools.lru_cache(maxsize=1024)
def warn_once(message: str) -> None:
    logger.warning(message)
