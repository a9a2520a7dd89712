# promtool test rules cotenant.rules.test.yml
# In each case n1 has the fault. n2 is healthy, has it only briefly, or does not know.
rule_files: [cotenant.rules.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="cotenant", instance="n1:9489"}', values: 0x10}
      - {series: 'up{job="cotenant", instance="n2:9489"}', values: 1x7 0x2}
      - {series: 'up{job="other", instance="n2:9100"}', values: 0x10}
    alert_rule_test:
      - eval_time: 10m
        alertname: CotenantAgentDown
        exp_alerts:
          - exp_labels: {severity: critical, job: cotenant, instance: "n1:9489"}
            exp_annotations:
              summary: "cotenantd on n1:9489 does not answer, so new share jobs there fail or run without limits."

  - interval: 1m
    input_series:
      - {series: 'cotenant_gpu_unenforced_jobs{node="n1"}', values: 1x10}
      - {series: 'cotenant_gpu_unenforced_jobs{node="n2"}', values: 0x10}
    alert_rule_test:
      - eval_time: 10m
        alertname: CotenantLimitsNotInForce
        exp_alerts:
          - exp_labels: {severity: warning, node: n1}
            exp_annotations:
              summary: "Jobs run without limits on n1: see `cotenant status` there."

  - interval: 1m
    input_series:
      - {series: 'cotenant_gpu_shortfall_seconds_total{node="n1"}', values: 0x15 60+60x4}
      - {series: 'cotenant_gpu_shortfall_seconds_total{node="n2"}', values: 900x15 920x4}
    alert_rule_test:
      - eval_time: 20m
        alertname: CotenantGuaranteeNotInForce
        exp_alerts:
          - exp_labels: {severity: warning, node: n1}
            exp_annotations:
              summary: "Jobs get less than their share of a GPU on n1: cotenantd's log names them and the cause."

  - interval: 1m
    input_series:
      - {series: 'cotenant_gpu_idle_allocated_ratio{node="n1"}', values: 0.75x70}
      - {series: 'cotenant_gpu_idle_allocated_ratio{node="n2"}', values: 1x30 0.25 1x38}
    alert_rule_test:
      - eval_time: 70m
        alertname: CotenantGPUHeldIdle
        exp_alerts:
          - exp_labels: {severity: info, node: n1}
            exp_annotations:
              summary: "Idle jobs hold 75% of a GPU on n1: see `cotenant idle` there."

  - interval: 1m
    input_series:
      - {series: 'cotenant_gpu_mig_instances{node="n1", profile="1g.10gb", state="stuck"}', values: 1x20}
      - {series: 'cotenant_gpu_mig_instances{node="n2", profile="1g.10gb", state="in use"}', values: 7x20}
    alert_rule_test:
      - eval_time: 20m
        alertname: CotenantMIGInstanceStuck
        exp_alerts:
          - exp_labels: {severity: warning, node: n1, profile: 1g.10gb, state: stuck}
            exp_annotations:
              summary: "A 1g.10gb MIG instance on n1 cannot be removed: look for a process that still holds it."

  - interval: 1m
    input_series:
      - {series: 'cotenant_outbox_runs{node="n1", state="waiting"}', values: 50+1x70}
      - {series: 'cotenant_outbox_runs{node="n1", state="blocked"}', values: 1x70}
      - {series: 'cotenant_outbox_runs{node="n2", state="waiting"}', values: 3x60 200x9}
      - {series: 'cotenant_outbox_runs{node="n2", state="blocked"}', values: 0x70}
    alert_rule_test:
      - eval_time: 70m
        alertname: CotenantSummariesLate
        exp_alerts:
          - exp_labels: {severity: warning, node: n1, state: waiting}
            exp_annotations:
              summary: "Summaries from n1 do not reach slurmdbd: see cotenantd's log."
      - eval_time: 70m
        alertname: CotenantSummariesBlocked
        exp_alerts:
          - exp_labels: {severity: warning, node: n1, state: blocked}
            exp_annotations:
              summary: "n1 cannot write summaries to the comment field: see cotenantd's log, and accounting.field."
