# For `promtool test rules`. Each alert is seen to fire, and to stay quiet where it should.
rule_files: [../../deploy/prometheus/alerts.yml]
evaluation_interval: 1m

tests:
  - name: drift alerts once a site and cause, however many replicas report it
    interval: 1m
    input_series:
      - {series: 'pcir_drift_cause{instance="1", site="a", signal="acquisition"}', values: 1x20 0x5}
      - {series: 'pcir_drift_cause{instance="2", site="a", signal="acquisition"}', values: 1x20 0x5}
      - {series: 'pcir_drift_cause{instance="1", site="a", signal="features"}', values: 0x25}
      - {series: 'pcir_drift_cause{instance="1", site="b", signal="features"}', values: 1x25}
      - {series: 'pcir_drift_cause{instance="1", site="brief", signal="acquisition"}', values: 0x9 1x5 0x9}
    alert_rule_test:
      - {alertname: PcirAcquisitionDrift, eval_time: 9m}
      - alertname: PcirAcquisitionDrift
        eval_time: 15m
        exp_alerts:
          - exp_labels: {site: a, severity: critical}
            exp_annotations:
              summary: Stain, scanner or focus has changed at a.
              runbook_url: http://127.0.0.1:8000/monitoring.html#pciracquisitiondrift
      - {alertname: PcirAcquisitionDrift, eval_time: 22m}
      - alertname: PcirFeatureDrift
        eval_time: 15m
        exp_alerts:
          - exp_labels: {site: b, severity: warning}
            exp_annotations:
              summary: Tissue from b is unlike the calibration's.
              runbook_url: http://127.0.0.1:8000/monitoring.html#pcirfeaturedrift

  - name: a new site is said not to be calibrated
    interval: 1m
    input_series:
      - {series: 'pcir_drift_cause{site="new", signal="acquisition"}', values: 1x15}
      - {series: 'pcir_drift_calibrated{site="new"}', values: 0x15}
    alert_rule_test:
      - alertname: PcirAcquisitionDrift
        eval_time: 15m
        exp_alerts:
          - exp_labels: {site: new, severity: critical}
            exp_annotations:
              summary: new is not calibrated, and is unlike the training sites.
              runbook_url: http://127.0.0.1:8000/monitoring.html#pciracquisitiondrift

  - name: blank slides, and a broken promise
    interval: 1m
    input_series:
      - {series: 'pcir_drift_cause{site="a", signal="background"}', values: 1x30}
      - {series: 'pcir_drift_cause{site="b", signal="background"}', values: 0x30}
      - {series: 'pcir_feedback_promise_broken{site="a"}', values: 0x30}
      - {series: 'pcir_feedback_promise_broken{site="b"}', values: 1x30}
    alert_rule_test:
      - alertname: PcirBackgroundDrift
        eval_time: 15m
        exp_alerts:
          - exp_labels: {site: a, severity: critical}
            exp_annotations:
              summary: Slides from a are mostly background, being blank or washed out.
              runbook_url: http://127.0.0.1:8000/monitoring.html#pcirbackgrounddrift
      - alertname: PcirFalsePositivesAbovePromise
        eval_time: 15m
        exp_alerts:
          - exp_labels: {site: b, severity: warning}
            exp_annotations:
              summary: Reviewers find more false positives at b than were promised.
              runbook_url: http://127.0.0.1:8000/monitoring.html#pcirfalsepositivesabovepromise

  - name: a site's first bad slide and its next, and a failed job, each for an hour
    interval: 1m
    input_series:
      - {series: 'pcir_unusable_slides_total{site="b"}', values: _x10 1x79 2x20}
      - {series: pcir_failed_jobs_total, values: 0x19 1x90}
    alert_rule_test:
      - {alertname: PcirUnusableSlide, eval_time: 9m}
      - alertname: PcirUnusableSlide
        eval_time: 15m
        exp_alerts: &unusable
          - exp_labels: {site: b, severity: warning}
            exp_annotations:
              summary: A slide from b is unreadable or grossly wrong, and has no usable result.
              runbook_url: http://127.0.0.1:8000/monitoring.html#pcirunusableslide
      - {alertname: PcirUnusableSlide, eval_time: 80m}
      - {alertname: PcirUnusableSlide, eval_time: 95m, exp_alerts: *unusable}
      - {alertname: PcirJobFailed, eval_time: 15m}
      - alertname: PcirJobFailed
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: A job has failed, so its slides or patches have no results.
              runbook_url: http://127.0.0.1:8000/monitoring.html#pcirjobfailed
      - {alertname: PcirJobFailed, eval_time: 85m}

  - name: a high anomaly rate is only news
    interval: 1m
    input_series:
      - {series: 'pcir_drift_state{site="a", state="elevated"}', values: 1x61}
      - {series: 'pcir_drift_cause{site="a", signal="anomaly_rate"}', values: 1x61}
      - {series: 'pcir_drift_state{site="b", state="elevated"}', values: 0x61}
    alert_rule_test:
      - {alertname: PcirAcquisitionDrift, eval_time: 61m}
      - {alertname: PcirFeatureDrift, eval_time: 61m}
      - alertname: PcirAnomalyRateElevated
        eval_time: 61m
        exp_alerts:
          - exp_labels: {site: a, severity: info}
            exp_annotations:
              summary: More is flagged at a than normal tissue explains.
              runbook_url: http://127.0.0.1:8000/monitoring.html#pciranomalyrateelevated

  - name: one replica loses the store, then the replicas go down in turn
    interval: 1m
    input_series:
      - {series: 'pcir_state_up{instance="1"}', values: 1x20}
      - {series: 'pcir_state_up{instance="2"}', values: 1x9 0x10}
      - {series: 'up{job="pcir", instance="1"}', values: 1x20 0x20}
      - {series: 'up{job="pcir", instance="2"}', values: 1x30 0x10}
    alert_rule_test:
      - {alertname: PcirStateUnavailable, eval_time: 9m}
      - alertname: PcirStateUnavailable
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: The state store does not answer, so no drift alert can fire.
              runbook_url: http://127.0.0.1:8000/monitoring.html#pcirstateunavailable
      - {alertname: PcirDown, eval_time: 30m}
      - alertname: PcirDown
        eval_time: 35m
        exp_alerts: &down
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: No replica of pcir can be scraped.
              runbook_url: http://127.0.0.1:8000/monitoring.html#pcirdown
      - {alertname: PcirDown, eval_time: 60m, exp_alerts: *down}  # With no target left at all.

  - name: errors and overload, which probes do not dilute and callers' mistakes do not cause
    interval: 1m
    input_series:
      - {series: 'pcir_requests_total{route="/readyz", code="200"}', values: 0+100000x40}
      - {series: 'pcir_requests_total{route="/v1/score", code="200"}', values: 0+50x40}
      - {series: 'pcir_requests_total{route="/v1/score", code="422"}', values: 0+20x40}
      - {series: 'pcir_requests_total{route="/v1/score", code="500"}', values: 0x19 0+10x20}
      - {series: 'pcir_requests_total{route="/v1/score", code="429"}', values: 0x19 0+20x20}
    alert_rule_test:
      - {alertname: PcirServerErrors, eval_time: 20m}
      - {alertname: PcirOverloaded, eval_time: 20m}
      - alertname: PcirServerErrors
        eval_time: 40m
        exp_alerts:
          - exp_labels: {route: /v1/score, severity: critical}
            exp_annotations:
              summary: 10% of requests to /v1/score fail in the server.
              runbook_url: http://127.0.0.1:8000/monitoring.html#pcirservererrors
      - alertname: PcirOverloaded
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: 20% of scoring requests are turned away.
              runbook_url: http://127.0.0.1:8000/monitoring.html#pciroverloaded

  - name: an open console's polling does not hide failures of scoring
    interval: 1m
    input_series:
      - {series: 'pcir_requests_total{route="/v1/model", code="200"}', values: 0+30x20}
      - {series: 'pcir_requests_total{route="/v1/drift", code="200"}', values: 0+30x20}
      - {series: 'pcir_requests_total{route="/v1/drift/{site}/history", code="200"}', values: 0+30x20}
      - {series: 'pcir_requests_total{route="/v1/score", code="200"}', values: 0+19x20}
      - {series: 'pcir_requests_total{route="/v1/score", code="500"}', values: 0+1x20}
    alert_rule_test:
      - alertname: PcirServerErrors
        eval_time: 20m
        exp_alerts:
          - exp_labels: {route: /v1/score, severity: critical}
            exp_annotations:
              summary: 5% of requests to /v1/score fail in the server.
              runbook_url: http://127.0.0.1:8000/monitoring.html#pcirservererrors

  - name: unreadable patches, by site
    interval: 1m
    input_series:
      - {series: 'pcir_patches_total{site="a", status="ok"}', values: 0+75x30}
      - {series: 'pcir_patches_total{site="a", status="rejected"}', values: 0+25x30}
      - {series: 'pcir_patches_total{site="b", status="ok"}', values: 0+9900x30}
      - {series: 'pcir_patches_total{site="b", status="rejected"}', values: 0+100x30}
    alert_rule_test:
      - alertname: PcirUnreadablePatches
        eval_time: 30m
        exp_alerts:
          - exp_labels: {site: a, severity: warning}
            exp_annotations:
              summary: 25% of patches from a are rejected.
              runbook_url: http://127.0.0.1:8000/monitoring.html#pcirunreadablepatches

  - name: latency, once requests begin to wait
    interval: 1m
    input_series:
      - {series: 'pcir_request_seconds_bucket{route="/v1/score", le="5"}', values: 0+100x20 2000x19}
      - {series: 'pcir_request_seconds_bucket{route="/v1/score", le="10"}', values: 0+100x40}
      - {series: 'pcir_request_seconds_bucket{route="/v1/score", le="+Inf"}', values: 0+100x40}
    alert_rule_test:
      - {alertname: PcirHighLatency, eval_time: 20m}
      - alertname: PcirHighLatency
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: One request in twenty takes over 9.75s.
              runbook_url: http://127.0.0.1:8000/monitoring.html#pcirhighlatency
