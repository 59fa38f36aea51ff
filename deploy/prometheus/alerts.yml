# Replicas that share a store all report the same drift, so drift takes their maximum, not their sum.
groups:
  - name: pcir-drift
    rules:
      - alert: PcirAcquisitionDrift
        expr: max by (site) (pcir_drift_cause{signal="acquisition"}) == 1
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: Stain, scanner or focus has changed at {{ $labels.site }}.
          runbook_url: docs/monitoring.md#pciracquisitiondrift

      - alert: PcirFeatureDrift
        expr: max by (site) (pcir_drift_cause{signal="features"}) == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Tissue from {{ $labels.site }} is unlike the calibration's.
          runbook_url: docs/monitoring.md#pcirfeaturedrift

      - alert: PcirAnomalyRateElevated
        expr: max by (site) (pcir_drift_state{state="elevated"}) == 1
        for: 1h
        labels: {severity: info}
        annotations:
          summary: More is flagged at {{ $labels.site }} than normal tissue explains.
          runbook_url: docs/monitoring.md#pciranomalyrateelevated

      - alert: PcirStateUnavailable
        expr: min(pcir_state_up) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The state store does not answer, so no drift alert can fire.
          runbook_url: docs/monitoring.md#pcirstateunavailable

  - name: pcir-service
    rules:
      - alert: PcirDown
        expr: absent(up{job="pcir"} == 1)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No replica of pcir can be scraped.
          runbook_url: docs/monitoring.md#pcirdown

      # By route, or an open console's polling would dilute the failures of scoring.
      - alert: PcirServerErrors
        expr: |
          sum by (route) (rate(pcir_requests_total{route=~"/v1/.*", code=~"5.."}[5m]))
            / sum by (route) (rate(pcir_requests_total{route=~"/v1/.*"}[5m])) > 0.01
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests to {{ $labels.route }} fail in the server."
          runbook_url: docs/monitoring.md#pcirservererrors

      - alert: PcirUnreadablePatches
        expr: |
          sum by (site) (rate(pcir_patches_total{status="rejected"}[15m]))
            / sum by (site) (rate(pcir_patches_total[15m])) > 0.05
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of patches from {{ $labels.site }} are rejected."
          runbook_url: docs/monitoring.md#pcirunreadablepatches

      # A request's time grows with its patches: fit the limit to what your callers send.
      - alert: PcirHighLatency
        expr: |
          histogram_quantile(0.95,
            sum by (le) (rate(pcir_request_seconds_bucket{route="/v1/score"}[5m]))) > 5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: One request in twenty takes over {{ $value | humanizeDuration }}.
          runbook_url: docs/monitoring.md#pcirhighlatency

      - alert: PcirOverloaded
        expr: |
          sum(rate(pcir_requests_total{route="/v1/score", code="429"}[5m]))
            / sum(rate(pcir_requests_total{route="/v1/score"}[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of scoring requests are turned away."
          runbook_url: docs/monitoring.md#pciroverloaded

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
          runbook_url: docs/monitoring.md#pcirsitesilent
