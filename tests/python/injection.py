"""Makes `sim` go wrong, through the functions of src/sim/testing.h."""

import ctypes
from pathlib import Path

import tutti

LAUNCH_ERROR, LATE_ERROR, OUT_OF_MEMORY, STALL, NO_MORE_MEMORY, CAPTURE_ERROR = range(6)

_library = ctypes.CDLL(str(Path(tutti._C.__file__).with_name("libtutti_sim.so")))

inject = _library.tutti_sim_inject
inject.argtypes, inject.restype = [ctypes.c_int32, ctypes.c_int64], None
reset = _library.tutti_sim_reset
reset.restype = None
is_pending = _library.tutti_sim_injection_pending
kernels, copies, violations = _library.tutti_sim_kernels, _library.tutti_sim_copies, _library.tutti_sim_violations
log_streams, log, take_stream = _library.tutti_sim_log_streams, _library.tutti_sim_log, _library.tutti_sim_take_stream
push_copies = _library.tutti_sim_push_copies
refusals = _library.tutti_sim_refusals
kernels.restype = copies.restype = violations.restype = refusals.restype = ctypes.c_int64
