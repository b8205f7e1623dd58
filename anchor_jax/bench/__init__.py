"""Times the op, or a whole prefill, beside the fastest dense attention on this machine."""
