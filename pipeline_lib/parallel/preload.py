"""Imported once by the server that CPU workers are forked from, which saves each of them many seconds."""

import gc

from pipeline_lib.console import quiet_libraries

quiet_libraries()
gc.disable()  # Importing makes a great many objects, and no garbage.

from pipeline_lib.models.registry import import_families  # noqa: E402

import_families()
gc.freeze()
gc.enable()
