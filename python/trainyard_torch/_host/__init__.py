"""What runs in the caller's process, beside the simulator."""
