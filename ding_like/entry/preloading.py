"""Importing this loads torch and the stock middleware for the life of the process. It is for processes of our own.

The garbage collector would walk all their objects again and again while they load, and later stall training
for 0.2 s at a time. In a forked node it would also touch, and so copy, the memory that the nodes share.
"""

import gc
from importlib import import_module

gc.disable()
try:
    import_module("ding_like.framework.middleware")
finally:
    gc.freeze()
    gc.enable()
