rule_files: [alerts.yml]

scrape_configs:
  - job_name: lastword
    scrape_interval: 15s
    authorization:
      credentials_file: lastword.key  # the secret of the metrics_only key
    static_configs:
      - targets: ["127.0.0.1:8000"]  # every host, and not nginx
