"""Freezes and re-enables the garbage collector, as the fork server's last import.

The server starts without the collector, which would slow its imports. The collector never visits frozen objects, so the
nodes do not copy the memory that they share.
"""

import gc

gc.freeze()
gc.enable()
