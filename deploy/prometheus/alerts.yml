# Alert rules for a jfmerge cluster. Copy this file beside prometheus.yml, and add there:
#
#   rule_files: [alerts.yml]
#   scrape_configs:
#     - job_name: jfmerge
#       static_configs:
#         - targets: ["127.0.0.1:8787"]    # the dashboard; /metrics needs no token
#
# The rules take the job's name to be jfmerge. After changing them, run
# `promtool test rules alerts_test.yml`.
groups:
  - name: jfmerge
    rules:
      - alert: JfmergeSchedulerDown
        expr: up{job="jfmerge"} == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The scheduler at {{ $labels.instance }} does not answer."
          description: Start `jfmerge cluster` again. It takes up the jobs that were open.

      # With --slurm, make this longer than the usual wait in SLURM's queue.
      - alert: JfmergeNoWorkers
        expr: sum without (device) (jfmerge_workers) == 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "The cluster at {{ $labels.instance }} has no worker."
          description: Jobs fail after --worker-timeout. The cluster's log says why the workers left.

      # A cluster that has had no GPU for a week is taken to need none.
      - alert: JfmergeGpuWorkersLost
        expr: >-
          jfmerge_workers{device="gpu"} == 0
          and max_over_time(jfmerge_workers{device="gpu"}[7d]) > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "The cluster at {{ $labels.instance }} has lost all its GPU workers."
          description: See the cluster's log, and `nvidia-smi` on the workers' machines.

      - alert: JfmergeJobsFailing
        expr: increase(jfmerge_jobs_ended_total{state="failed"}[1h]) > 3.5
        labels: {severity: warning}
        annotations:
          summary: "Four or more jobs have failed at {{ $labels.instance }} within an hour."
          description: "`jfmerge status` lists their errors. Bad input counts too."

      - alert: JfmergeNoJobEnds
        expr: >-
          sum without (state) (jfmerge_jobs) > 0
          and sum without (state) (increase(jfmerge_jobs_ended_total[10m])) == 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "Jobs are open at {{ $labels.instance }}, and none has ended for an hour."
          description: "`jfmerge status` shows each job's stage, and what it waits for."

      - alert: JfmergeQueueLong
        expr: jfmerge_oldest_queued_seconds > 3600
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A job at {{ $labels.instance }} has been queued for over an hour."
          description: Add workers, or raise the priority of urgent jobs.

      # Half of the default --busy-timeout, after which the job fails.
      - alert: JfmergeWaitingForMemory
        expr: jfmerge_oldest_wait_seconds > 300
        labels: {severity: warning}
        annotations:
          summary: "A job at {{ $labels.instance }} has waited five minutes for {{ $labels.device }} memory."
          description: "`jfmerge status --workers` names the job or program that holds it."

      - alert: JfmergeMemoryTakenByOthers
        expr: >-
          jfmerge_memory_free_bytes / jfmerge_memory_total_bytes < 0.1
          and on (job, instance) jfmerge_jobs{state="running"} == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.device }} memory of {{ $labels.worker }} is nearly full, though no job runs."
          description: Another program is using it, so the next jobs may have to wait.
