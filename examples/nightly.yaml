# orchestrator schedule create nightly --cron '0 2 * * *' -f examples/nightly.yaml
nodes: [2, 4]
gpus: 8
machine: a3-mega
store: gs://my-bucket/runs
benchmarks: [allreduce, links]
thresholds:
  - {benchmark: allreduce, metric: busbw, nodes: 2, min: 120}
