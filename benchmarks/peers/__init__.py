"""Off-the-shelf lipreading pipelines, which the benchmarks run beside ours."""
