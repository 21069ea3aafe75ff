"""Why GPUs hang or starve: one check per file."""
