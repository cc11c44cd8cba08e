# Prometheus alert rules for `foldline run --listen ADDRESS`, scraped under the job name `foldline`.
groups:
  - name: foldline
    rules:
      - alert: FoldlineDown
        expr: up{job="foldline"} == 0
        for: 2m
        labels: { severity: page }
        annotations: { summary: "{{ $labels.instance }} does not answer. Its last log line says why it ended." }
      - alert: FoldlineFailing
        expr: foldline_failing_seconds > 120
        labels: { severity: page }
        annotations: { summary: "{{ $labels.pipeline }}: {{ $labels.subject }} is failing. /status has the cause." }
      - alert: FoldlineBehind
        expr: foldline_lag_seconds > 60 and foldline_lag_events > 0
        for: 5m
        labels: { severity: page }
        annotations: { summary: "{{ $labels.pipeline }} is over a minute behind {{ $labels.source }}." }
      - alert: FoldlineStoreBehind
        expr: foldline_sink_lag_seconds > 60
        for: 5m
        labels: { severity: page }
        annotations: { summary: "The store {{ $labels.sink }} is over a minute behind {{ $labels.pipeline }}." }
      - alert: FoldlineBreaks
        expr: foldline_break_alarms > 0
        labels: { severity: page }
        annotations: { summary: "{{ $labels.reconciliation }} has {{ $value }} breaks past their grace." }
      - alert: FoldlineOldGap
        expr: foldline_oldest_gap_seconds > 600
        labels: { severity: ticket }
        annotations: { summary: "An aggregate of {{ $labels.pipeline }} has waited ten minutes. See `foldline status`." }
      - alert: FoldlineRejects
        expr: foldline_unresolved_rejects > 0
        for: 5m
        labels: { severity: ticket }
        annotations: { summary: "{{ $labels.pipeline }} has {{ $value }} unresolved rejects. See `foldline rejects`." }
      - alert: FoldlineViewErrors
        expr: foldline_errors > 0
        for: 5m
        labels: { severity: ticket }
        annotations: { summary: "Views of {{ $labels.pipeline }} leave out {{ $value }} rows. See foldline_errors." }
      - alert: FoldlineSlowCommits
        expr: histogram_quantile(0.9, rate(foldline_commit_seconds_bucket[5m])) > 5
        for: 10m
        labels: { severity: ticket }
        annotations: { summary: "Commits of {{ $labels.pipeline }} take so long that reading waits for them." }
      - alert: FoldlineDeadLetters
        expr: foldline_outbox_dead_letters > 0
        labels: { severity: page }
        annotations: { summary: "The brokers refuse {{ $value }} events of {{ $labels.pipeline }}. See `foldline outbox`." }
      - alert: FoldlineOutboxBehind
        expr: foldline_outbox_oldest_seconds > 60
        for: 5m
        labels: { severity: page }
        annotations: { summary: "The outbox of {{ $labels.pipeline }} is not being published. Is a relay running?" }
      - alert: FoldlineSagasStuck
        expr: foldline_sagas_stuck > 0
        labels: { severity: page }
        annotations: { summary: "{{ $value }} of {{ $labels.saga }} wait for a person. See `foldline sagas`." }
      - alert: FoldlineSagasNotStarted
        expr: foldline_saga_step_oldest_seconds{step=""} > 60 and on (pipeline, saga) foldline_sagas_stuck == 0
        for: 5m
        labels: { severity: ticket }
        annotations: { summary: "{{ $labels.saga }} is over a minute behind its triggers. Raise its `concurrency`, or add a runner." }
