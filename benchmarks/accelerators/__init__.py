"""Compiles the calls for GPUs and TPUs (`__main__`), or tests and times them on one (`run`)."""
