"""Programs that run on gloo and in the simulator alike, and know of neither."""
