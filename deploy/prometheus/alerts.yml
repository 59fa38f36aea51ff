# Replicas that share a store all report the same drift, so drift takes their maximum, not their sum.
# The runbook's links are to a local copy of the docs; docs/monitoring.md says how to change them.
groups:
  - name: pcir-drift
    rules:
      # Its value is 2 at a site that is not calibrated, where nothing need have changed.
      - alert: PcirAcquisitionDrift
        expr: |
          2 * (max by (site) (pcir_drift_cause{signal="acquisition"}) == 1)
            and on (site) pcir_drift_calibrated == 0
          or max by (site) (pcir_drift_cause{signal="acquisition"}) == 1
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: >-
            {{ if eq $value 2.0 }}{{ $labels.site }} is not calibrated, and is unlike the training
            sites.{{ else }}Stain, scanner or focus has changed at {{ $labels.site }}.{{ end }}
          runbook_url: http://127.0.0.1:8000/monitoring.html#pciracquisitiondrift

      - alert: PcirFeatureDrift
        expr: max by (site) (pcir_drift_cause{signal="features"}) == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Tissue from {{ $labels.site }} is unlike the calibration's.
          runbook_url: http://127.0.0.1:8000/monitoring.html#pcirfeaturedrift

      - alert: PcirBackgroundDrift
        expr: max by (site) (pcir_drift_cause{signal="background"}) == 1
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: Slides from {{ $labels.site }} are mostly background, being blank or washed out.
          runbook_url: http://127.0.0.1:8000/monitoring.html#pcirbackgrounddrift

      - alert: PcirFalsePositivesAbovePromise
        expr: max by (site) (pcir_feedback_promise_broken) == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Reviewers find more false positives at {{ $labels.site }} than were promised.
          runbook_url: http://127.0.0.1:8000/monitoring.html#pcirfalsepositivesabovepromise

      - alert: PcirAnomalyRateElevated
        expr: max by (site) (pcir_drift_state{state="elevated"}) == 1
        for: 1h
        labels: {severity: info}
        annotations:
          summary: More is flagged at {{ $labels.site }} than normal tissue explains.
          runbook_url: http://127.0.0.1:8000/monitoring.html#pciranomalyrateelevated

      - alert: PcirStateUnavailable
        expr: min(pcir_state_up) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The state store does not answer, so no drift alert can fire.
          runbook_url: http://127.0.0.1:8000/monitoring.html#pcirstateunavailable

  # A counter's first value is no increase, so each rule also looks for a counter that is new.
  # They wait a minute, since a scrape that failed an hour ago makes a counter look new.
  - name: pcir-lab
    rules:
      - alert: PcirUnusableSlide
        expr: |
          sum by (site) (increase(pcir_unusable_slides_total[1h]) > 0
            or (pcir_unusable_slides_total unless pcir_unusable_slides_total offset 1h)) > 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: A slide from {{ $labels.site }} is unreadable or grossly wrong, and has no usable result.
          runbook_url: http://127.0.0.1:8000/monitoring.html#pcirunusableslide

      - alert: PcirJobFailed
        expr: |
          sum(increase(pcir_failed_jobs_total[1h]) > 0
            or (pcir_failed_jobs_total unless pcir_failed_jobs_total offset 1h)) > 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: A job has failed, so its slides or patches have no results.
          runbook_url: http://127.0.0.1:8000/monitoring.html#pcirjobfailed

      # Three days outlast a weekend.
      - alert: PcirFlaggedSlideUnreviewed
        expr: time() - min by (site) (pcir_worklist_flagged_since_seconds) > 3 * 86400
        labels: {severity: warning}
        annotations:
          summary: A flagged slide from {{ $labels.site }} has waited over three days for review.
          runbook_url: http://127.0.0.1:8000/monitoring.html#pcirflaggedslideunreviewed

  - name: pcir-service
    rules:
      - alert: PcirDown
        expr: absent(up{job="pcir"} == 1)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No replica of pcir can be scraped.
          runbook_url: http://127.0.0.1:8000/monitoring.html#pcirdown

      # By route, or an open console's polling would dilute the failures of scoring.
      - alert: PcirServerErrors
        expr: |
          sum by (route) (rate(pcir_requests_total{route=~"/v[12]/.*|/score", code=~"5.."}[5m]))
            / sum by (route) (rate(pcir_requests_total{route=~"/v[12]/.*|/score"}[5m])) > 0.01
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests to {{ $labels.route }} fail in the server."
          runbook_url: http://127.0.0.1:8000/monitoring.html#pcirservererrors

      - alert: PcirUnreadablePatches
        expr: |
          sum by (site) (rate(pcir_patches_total{status="rejected"}[15m]))
            / sum by (site) (rate(pcir_patches_total[15m])) > 0.05
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of patches from {{ $labels.site }} are rejected."
          runbook_url: http://127.0.0.1:8000/monitoring.html#pcirunreadablepatches

      # A request's time grows with its patches: fit the limit to what your callers send.
      - alert: PcirHighLatency
        expr: |
          histogram_quantile(0.95,
            sum by (le) (rate(pcir_request_seconds_bucket{route=~".*/(score|infer)"}[5m]))) > 5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: One request in twenty takes over {{ $value | humanizeDuration }}.
          runbook_url: http://127.0.0.1:8000/monitoring.html#pcirhighlatency

      - alert: PcirOverloaded
        expr: |
          sum(rate(pcir_requests_total{route=~".*/(score|infer)", code="429"}[5m]))
            / sum(rate(pcir_requests_total{route=~".*/(score|infer)"}[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of scoring requests are turned away."
          runbook_url: http://127.0.0.1:8000/monitoring.html#pciroverloaded

  - name: pcir-sites
    interval: 5m  # It reads two weeks of samples.
    rules:
      # Three days outlast a weekend, and 1,000 patches tell a real site from a trial.
      # The last clause is for a counter that began within those days: its first value is no increase.
      - alert: PcirSiteSilent
        expr: |
          sum by (site) (increase(pcir_patches_total{site!="OTHER"}[14d])) > 1000
            unless on (site) increase(pcir_patches_total[3d]) > 0
            unless on (site) (last_over_time(pcir_patches_total[3d]) unless pcir_patches_total offset 3d)
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.site }} has sent nothing for three days."
          runbook_url: http://127.0.0.1:8000/monitoring.html#pcirsitesilent
