"""Reduces garbage collection in every Python process that a test starts. conftest.py adds it to PYTHONPATH.

The tests import torch hundreds of times, and a third of that time goes to collections that free nothing.
"""

import atexit
import gc

gc.set_threshold(1_000_000)
atexit.register(gc.freeze)
