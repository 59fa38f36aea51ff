"""What the server records: metrics, drift, logs and the audit log."""
