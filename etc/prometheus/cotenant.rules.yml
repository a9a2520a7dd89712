# Alert rules for cotenant. Add this file to rule_files, and scrape the agents in a job named cotenant.
groups:
  - name: cotenant
    rules:
      - alert: CotenantAgentDown
        expr: up{job="cotenant"} == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "cotenantd on {{ $labels.instance }} does not answer, so new share jobs there fail or run without limits."

      - alert: CotenantLimitsNotInForce
        expr: cotenant_gpu_unenforced_jobs > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Jobs run without limits on {{ $labels.node }}: see `cotenant status` there."

      - alert: CotenantGuaranteeNotInForce
        expr: increase(cotenant_gpu_shortfall_seconds_total[15m]) > 60
        labels: {severity: warning}
        annotations:
          summary: "Jobs get less than their share of a GPU on {{ $labels.node }}: cotenantd's log names them and the cause."

      - alert: CotenantGPUHeldIdle
        expr: cotenant_gpu_idle_allocated_ratio >= 0.5
        for: 1h
        labels: {severity: info}
        annotations:
          summary: "Idle jobs hold {{ $value | humanizePercentage }} of a GPU on {{ $labels.node }}: see `cotenant idle` there."

      - alert: CotenantMIGInstanceStuck
        expr: cotenant_gpu_mig_instances{state="stuck"} > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "A {{ $labels.profile }} MIG instance on {{ $labels.node }} cannot be removed: look for a process that still holds it."

      - alert: CotenantSummariesLate
        # A busy node always has a few on their way, and a requeued job's wait until its last run ends.
        expr: cotenant_outbox_runs{state="waiting"} > 50
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "Summaries from {{ $labels.node }} do not reach slurmdbd: see cotenantd's log."

      - alert: CotenantSummariesBlocked
        expr: cotenant_outbox_runs{state="blocked"} > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} cannot write summaries to the comment field: see cotenantd's log, and accounting.field."
