"""Horovod's estimators and their stores all need this module."""

raise ImportError(
    "Roundel does not have Horovod's Spark estimators and their stores. "
    "Put the training into a function, and pass it to horovod.spark.run"
)
