"""`roundelrun --doctor`, which examines hosts and the links between them with short jobs."""
