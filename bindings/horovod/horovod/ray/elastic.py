from roundel.ray import ElasticRayExecutor as ElasticRayExecutor
from roundel.ray import RayHostDiscovery as RayHostDiscovery
