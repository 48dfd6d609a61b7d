"""A progress bar that leaves nothing behind."""

import threading

from tqdm import tqdm


class Bar(tqdm):  # type: ignore[type-arg]
    monitor_interval = 0
    _lock = threading.RLock()  # tqdm's own is a named semaphore, which a killed process would leak
