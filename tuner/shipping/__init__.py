"""Programs that run without the tuner: saved files, and object files for C."""
