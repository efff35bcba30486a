from roundel.spark import run as run
