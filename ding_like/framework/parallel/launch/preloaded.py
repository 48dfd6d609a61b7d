"""The fork server's last import. It starts without the garbage collector, which would slow its imports down.

What is frozen is never walked, so the nodes do not copy the memory that they share.
"""

import gc

gc.freeze()
gc.enable()
