# For `promtool test rules`. Apart, as its days would be slow to evaluate minute by minute.
rule_files: [../../deploy/prometheus/alerts.yml]
evaluation_interval: 1h

tests:
  - name: a site falls silent after its first day, whether or not the server restarts
    interval: 1h
    input_series:
      - {series: 'pcir_patches_total{site="quiet", instance="1"}', values: 0+100x24 2400x80}
      - {series: 'pcir_patches_total{site="restarted", instance="1"}', values: 0+100x24}
      - {series: 'pcir_patches_total{site="busy", instance="1"}', values: 0+100x104}
      - {series: 'pcir_patches_total{site="trial", instance="1"}', values: 0+1x24 24x80}
      - {series: 'pcir_patches_total{site="OTHER", instance="1"}', values: 0+100x24 2400x80}
      - {series: 'pcir_patches_total{site="one burst", instance="1"}', values: 0+100x24}
      - {series: 'pcir_patches_total{site="one burst", instance="2"}', values: _x60 500x44}
    alert_rule_test:
      - {alertname: PcirSiteSilent, eval_time: 90h}
      - alertname: PcirSiteSilent
        eval_time: 100h
        exp_alerts:
          - exp_labels: {site: quiet, severity: warning}
            exp_annotations:
              summary: quiet has sent nothing for three days.
              runbook_url: http://127.0.0.1:8000/monitoring.html#pcirsitesilent
          - exp_labels: {site: restarted, severity: warning}
            exp_annotations:
              summary: restarted has sent nothing for three days.
              runbook_url: http://127.0.0.1:8000/monitoring.html#pcirsitesilent

  - name: a flagged slide waits over a weekend, and then too long
    interval: 1h
    input_series:
      - {series: 'pcir_worklist_flagged_since_seconds{site="a"}', values: 0x80}
    alert_rule_test:
      - {alertname: PcirFlaggedSlideUnreviewed, eval_time: 70h}
      - alertname: PcirFlaggedSlideUnreviewed
        eval_time: 74h
        exp_alerts:
          - exp_labels: {site: a, severity: warning}
            exp_annotations:
              summary: A flagged slide from a has waited over three days for review.
              runbook_url: http://127.0.0.1:8000/monitoring.html#pcirflaggedslideunreviewed
