from horovod.spark import common as common
