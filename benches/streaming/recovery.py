"""What checkpoints add to a replay of the Parquet archive, and how soon Foldline is back from one."""

from measure import Cost, alternate
from replay import Workload

from streaming.deliveries import answer
from streaming.engine import Pipeline, files_source


def report_checkpoints(workload: Workload, rounds: int) -> None:
    archive = workload.part(1)
    pipelines = {
        "without": Pipeline.of(workload, "plain", files_source(archive), checkpoints=False),
        "with": Pipeline.of(workload, "checkpoints", files_source(archive)),
    }
    print(f"\ncheckpoints: the Parquet replay, medians of {rounds} alternating runs", flush=True)
    costs = alternate({name: pipeline.replay_afresh for name, pipeline in pipelines.items()}, rounds)
    expected = answer(workload, archive)
    for pipeline in pipelines.values():
        pipeline.check(expected)
    ratio = costs["with"].seconds / costs["without"].seconds
    print(f"{'without':26}{costs['without']}")
    print(f"{'with':26}{costs['with']}  {ratio:.2f} times as long (target 1.25)", flush=True)


def report_restart(workload: Workload, rounds: int) -> None:
    archive = workload.part(1)
    pipeline = Pipeline.of(workload, "checkpoints", files_source(archive))
    pipeline.replay_afresh()

    def until_ready() -> Cost:
        with pipeline.serve() as service:
            return service.ready()

    print(f"\nrestart: from a checkpoint of {workload.orders:,} orders, medians of {rounds} runs", flush=True)
    costs = alternate({"run": until_ready, "replay": pipeline.replay}, rounds)
    pipeline.check(answer(workload, archive))
    print(f"{'run, until ready':26}{costs['run']}  (target 3 s)")
    print(f"{'replay, with nothing new':26}{costs['replay']}", flush=True)
