# Tests of alerts.yml: promtool test rules alerts_test.yml
# In each, the instance "bad" must raise the alert in time and no sooner, and the others must not.
rule_files: [alerts.yml]
tests:
  - interval: 1m
    input_series:
      - series: up{job="jfmerge", instance="bad"}
        values: 1 0x20
      - series: up{job="jfmerge", instance="restarted"}
        values: 1 0 0 1x20
    alert_rule_test:
      - {alertname: JfmergeSchedulerDown, eval_time: 5m}
      - alertname: JfmergeSchedulerDown
        eval_time: 6m
        exp_alerts:
          - exp_labels: {job: jfmerge, instance: bad, severity: critical}
            exp_annotations:
              summary: "The scheduler at bad does not answer."
              description: "Start `jfmerge cluster` again. It takes up the jobs that were open."

  - interval: 1m
    input_series:
      - series: jfmerge_workers{job="jfmerge", instance="bad", device="cpu"}
        values: 0x20
      - series: jfmerge_workers{job="jfmerge", instance="bad", device="gpu"}
        values: 0x20
      - series: jfmerge_workers{job="jfmerge", instance="only-gpus", device="cpu"}
        values: 0x20
      - series: jfmerge_workers{job="jfmerge", instance="only-gpus", device="gpu"}
        values: 2x20
    alert_rule_test:
      - {alertname: JfmergeNoWorkers, eval_time: 9m}
      - alertname: JfmergeNoWorkers
        eval_time: 10m
        exp_alerts:
          - exp_labels: {job: jfmerge, instance: bad, severity: critical}
            exp_annotations:
              summary: "The cluster at bad has no worker."
              description: "Jobs fail after --worker-timeout. The cluster's log says why the workers left."

  - interval: 1m
    input_series:
      - series: jfmerge_workers{job="jfmerge", instance="bad", device="gpu"}
        values: 2 0x20
      - series: jfmerge_workers{job="jfmerge", instance="only-cpus", device="gpu"}
        values: 0x20
      - series: jfmerge_workers{job="jfmerge", instance="one-left", device="gpu"}
        values: 2 1x20
    alert_rule_test:
      - {alertname: JfmergeGpuWorkersLost, eval_time: 10m}
      - alertname: JfmergeGpuWorkersLost
        eval_time: 11m
        exp_alerts:
          - exp_labels: {job: jfmerge, instance: bad, device: gpu, severity: critical}
            exp_annotations:
              summary: "The cluster at bad has lost all its GPU workers."
              description: "See the cluster's log, and `nvidia-smi` on the workers' machines."

  - interval: 1m
    input_series:
      - series: jfmerge_jobs_ended_total{job="jfmerge", instance="bad", state="failed"}
        values: 0x70 1 2 3 4x9
      - series: jfmerge_jobs_ended_total{job="jfmerge", instance="three", state="failed"}
        values: 0x70 1 2 3x9
      - series: jfmerge_jobs_ended_total{job="jfmerge", instance="restarted", state="failed"}
        values: 9x70 0x12
    alert_rule_test:
      - {alertname: JfmergeJobsFailing, eval_time: 73m}
      - alertname: JfmergeJobsFailing
        eval_time: 74m
        exp_alerts:
          - exp_labels: {job: jfmerge, instance: bad, state: failed, severity: warning}
            exp_annotations:
              summary: "Four or more jobs have failed at bad within an hour."
              description: "`jfmerge status` lists their errors. Bad input counts too."

  - interval: 1m
    input_series:
      - series: jfmerge_jobs{job="jfmerge", instance="bad", state="running"}
        values: 1x90
      - series: jfmerge_jobs_ended_total{job="jfmerge", instance="bad", state="ok"}
        values: 5x90
      - series: jfmerge_jobs{job="jfmerge", instance="busy", state="running"}
        values: 1x90
      - series: jfmerge_jobs_ended_total{job="jfmerge", instance="busy", state="ok"}
        values: 0x29 1x29 2x29
      - series: jfmerge_jobs{job="jfmerge", instance="idle", state="running"}
        values: 0x90
      - series: jfmerge_jobs_ended_total{job="jfmerge", instance="idle", state="ok"}
        values: 5x90
    alert_rule_test:
      - {alertname: JfmergeNoJobEnds, eval_time: 60m}
      - alertname: JfmergeNoJobEnds
        eval_time: 62m
        exp_alerts:
          - exp_labels: {job: jfmerge, instance: bad, severity: warning}
            exp_annotations:
              summary: "Jobs are open at bad, and none has ended for an hour."
              description: "`jfmerge status` shows each job's stage, and what it waits for."

  - interval: 1m
    input_series:
      - series: jfmerge_oldest_queued_seconds{job="jfmerge", instance="bad"}
        values: 0+60x70
      - series: jfmerge_oldest_queued_seconds{job="jfmerge", instance="moving"}
        values: 900x70
    alert_rule_test:
      - {alertname: JfmergeQueueLong, eval_time: 65m}
      - alertname: JfmergeQueueLong
        eval_time: 66m
        exp_alerts:
          - exp_labels: {job: jfmerge, instance: bad, severity: warning}
            exp_annotations:
              summary: "A job at bad has been queued for over an hour."
              description: "Add workers, or raise the priority of urgent jobs."

  - interval: 1m
    input_series:
      - series: jfmerge_oldest_wait_seconds{job="jfmerge", instance="bad", device="gpu"}
        values: 0+60x9
      - series: jfmerge_oldest_wait_seconds{job="jfmerge", instance="brief", device="gpu"}
        values: 20x9
    alert_rule_test:
      - {alertname: JfmergeWaitingForMemory, eval_time: 5m}
      - alertname: JfmergeWaitingForMemory
        eval_time: 6m
        exp_alerts:
          - exp_labels: {job: jfmerge, instance: bad, device: gpu, severity: warning}
            exp_annotations:
              summary: "A job at bad has waited five minutes for gpu memory."
              description: "`jfmerge status --workers` names the job or program that holds it."

  - interval: 1m
    input_series:
      - series: jfmerge_memory_free_bytes{job="jfmerge", instance="bad", worker="w0", device="gpu"}
        values: 5x20
      - series: jfmerge_memory_total_bytes{job="jfmerge", instance="bad", worker="w0", device="gpu"}
        values: 80x20
      - series: jfmerge_jobs{job="jfmerge", instance="bad", state="running"}
        values: 0x20
      - series: jfmerge_memory_free_bytes{job="jfmerge", instance="busy", worker="w0", device="gpu"}
        values: 5x20
      - series: jfmerge_memory_total_bytes{job="jfmerge", instance="busy", worker="w0", device="gpu"}
        values: 80x20
      - series: jfmerge_jobs{job="jfmerge", instance="busy", state="running"}
        values: 1x20
      - series: jfmerge_memory_free_bytes{job="jfmerge", instance="free", worker="w0", device="gpu"}
        values: 70x20
      - series: jfmerge_memory_total_bytes{job="jfmerge", instance="free", worker="w0", device="gpu"}
        values: 80x20
      - series: jfmerge_jobs{job="jfmerge", instance="free", state="running"}
        values: 0x20
    alert_rule_test:
      - {alertname: JfmergeMemoryTakenByOthers, eval_time: 14m}
      - alertname: JfmergeMemoryTakenByOthers
        eval_time: 15m
        exp_alerts:
          - exp_labels: {job: jfmerge, instance: bad, worker: w0, device: gpu, severity: warning}
            exp_annotations:
              summary: "The gpu memory of w0 is nearly full, though no job runs."
              description: "Another program is using it, so the next jobs may have to wait."
