from roundel.ray import RayExecutor as RayExecutor
