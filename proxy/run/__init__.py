"""The processes: the supervisor, the hub and the workers."""
